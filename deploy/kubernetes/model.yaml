# A model server with the proxy as its sidecar. It needs Kubernetes 1.30.

apiVersion: apps/v1
# A pod that replaces another gets its volumes, and so sends its backlog.
kind: StatefulSet
metadata:
  name: model
spec:
  serviceName: model
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
      # For a Prometheus that follows these. ../prometheus has a job that needs none.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # The server must finish its streams in this time, and leave the sidecar 5 s to flush.
      terminationGracePeriodSeconds: 120
      # This lets the image's user write to the volumes, and leaves the modes of its files alone.
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: server
          image: model-server
          readinessProbe:
            httpGet: {path: /health, port: 8080}
          lifecycle:
            # The Service goes on sending requests for a moment after the pod is told to stop.
            preStop:
              sleep: {seconds: 10}
      # As an init container that keeps running, it starts before the server and stops after it.
      initContainers:
        - name: spanloom
          restartPolicy: Always
          image: spanloom
          args: [proxy, --config, /etc/spanloom/spanloom.toml, --output, usage=/var/log/spanloom/usage.jsonl]
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: OTEL_RESOURCE_ATTRIBUTES, value: "service.instance.id=$(POD)"}
          ports:
            - {name: http, containerPort: 4400}
            - {name: admin, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          resources:
            # No limit on the processor, since throttling would stall every stream.
            requests: {cpu: 250m, memory: 256Mi}
            # With these settings, the buffers can take 1,280 MiB while a collector is down or plugins lag.
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/spanloom, readOnly: true}
            - {name: state, mountPath: /var/lib/spanloom}
            - {name: usage, mountPath: /var/log/spanloom}
            - {name: cache, mountPath: /var/cache}
      volumes:
        - name: settings
          configMap: {name: spanloom}
        # The plugins are compiled once for each pod, for the processor of its node.
        - name: cache
          emptyDir: {sizeLimit: 256Mi}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}
    - metadata: {name: usage}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  selector: {app: model}
  ports:
    - {name: http, port: 80, targetPort: 4400}
