# One study, on a cluster that lasts as long as it does.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: daskgen-study
spec:
  cluster:
    spec:
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          volumes: &volumes
            - {name: tls, secret: {secretName: daskgen-tls, defaultMode: 288}}  # 0440
            - {name: data, persistentVolumeClaim: {claimName: daskgen-data}}
          containers:
            - name: scheduler
              image: &image daskgen:0.1.0
              args:
                [dask, scheduler, --protocol=tls, --port=8786, "--dashboard-address=127.0.0.1:8787"]
              ports: [{name: tcp-comm, containerPort: 8786, protocol: TCP}]
              resources: {limits: {cpu: "1", memory: 4Gi}}
              volumeMounts: &mounts
                - {name: tls, mountPath: /etc/daskgen/tls, readOnly: true}
                - {name: data, mountPath: /data}
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: daskgen-study, dask.org/component: scheduler}
          ports: [{name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}]
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - $(DASK_SCHEDULER_ADDRESS)
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=8
                - --dashboard-address=127.0.0.1:0
              env:
                # The operator's own value would be tcp://.
                - &address {name: DASK_SCHEDULER_ADDRESS, value: "tls://daskgen-study-scheduler:8786"}
              resources: {limits: {cpu: "8", memory: 32Gi}}
              volumeMounts: *mounts
  job:
    spec:
      restartPolicy: OnFailure  # the study resumes
      automountServiceAccountToken: false
      securityContext: *user
      volumes: *volumes
      initContainers:
        - name: wait-for-workers
          image: *image
          args: [python, -c, "import distributed; distributed.Client(timeout=600).wait_for_workers(4)"]
          env: [*address]
          volumeMounts: *mounts
      containers:
        - name: study
          image: *image
          args: [study.sh, "/data/chr*.vcf.gz", /data/phenotypes.tsv, height, /data/study]
          env: [*address]
          resources: {limits: {cpu: "2", memory: 16Gi}}
          volumeMounts: *mounts
