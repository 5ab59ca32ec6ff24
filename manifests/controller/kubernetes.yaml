# Two controllers in the namespace llm, of which the holder of the Lease acts. Their rights are those of
# ../rbac.yaml. Set the image to your build of the Containerfile, and put the documents in a ConfigMap:
#   kubectl -n llm create configmap fleet-documents --from-file=fleet/
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpufleet-controller, namespace: llm}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpufleet-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpufleet-controller}
    spec:
      serviceAccountName: gpufleet
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpufleet-controller}
      containers:
        - name: controller
          image: localhost/gpufleet:latest
          imagePullPolicy: IfNotPresent
          args: [controller, /etc/gpufleet/fleet, "--listen=0.0.0.0:9477", --lease=gpufleet.controller]
          ports: [{name: metrics, containerPort: 9477}]
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            # No limit on CPU: a throttled client would spoil the load tests.
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: documents, mountPath: /etc/gpufleet/fleet, readOnly: true}
            - {name: home, mountPath: /var/lib/gpufleet-controller}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: documents, configMap: {name: fleet-documents}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# For /targets. Scrape /metrics from each pod, since only the leader has drift and load tests to show.
apiVersion: v1
kind: Service
metadata: {name: gpufleet-controller, namespace: llm}
spec:
  selector: {app.kubernetes.io/name: gpufleet-controller}
  ports: [{name: metrics, port: 9477, targetPort: metrics}]
