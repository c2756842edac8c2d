# A standing cluster. Jupyter and the dashboard listen on loopback: use kubectl port-forward.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: daskgen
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
          args: [dask, scheduler, --protocol=tls, --port=8786, "--dashboard-address=127.0.0.1:8787"]
          ports: [{name: tcp-comm, containerPort: 8786, protocol: TCP}]
          resources: {limits: {cpu: "1", memory: 4Gi}}
          volumeMounts: &mounts
            - {name: tls, mountPath: /etc/daskgen/tls, readOnly: true}
            - {name: data, mountPath: /data}
        - name: jupyter
          image: *image
          args: [jupyter, lab, --ip=127.0.0.1, --port=8888, --no-browser]
          env:
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://127.0.0.1:8786"}
            - name: JUPYTER_TOKEN
              valueFrom: {secretKeyRef: {name: daskgen-jupyter, key: token}}
          resources: {limits: {cpu: "2", memory: 16Gi}}
          volumeMounts: *mounts
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: daskgen, dask.org/component: scheduler}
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
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://daskgen-scheduler:8786"}
          resources: {limits: {cpu: "8", memory: 32Gi}}
          volumeMounts: *mounts
