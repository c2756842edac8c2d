from .coefficients import kinship as kinship
from .comparison import compare as compare
from .inheritance import mendel_errors as mendel_errors
from .people import Pedigree as Pedigree
from .reading import read as read
from .sampling_error import grm_variance as grm_variance
