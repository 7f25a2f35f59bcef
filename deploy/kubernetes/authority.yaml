# A domain's authority. Set DOMAIN before the first start. See docs/containers.md.
apiVersion: v1
kind: Service
metadata:
  name: sealbus-authority
spec:
  selector: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: authority}
  # There is no other pod to turn to, and nodes must reach this one whatever its state, as in a recovery.
  publishNotReadyAddresses: true
  ports:
    - {name: sealbus, port: 7420, targetPort: sealbus}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sealbus-authority
spec:
  # A second replica would make a second domain.
  replicas: 1
  serviceName: sealbus-authority
  selector:
    matchLabels: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: authority}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: authority}
    spec:
      automountServiceAccountToken: false
      # Otherwise every Service here adds variables such as SEALBUS_RELAY_PORT, among the program's own.
      enableServiceLinks: false
      # A running command stops within 5 seconds. As process 1, one that is still starting ignores SIGTERM.
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each mount opens every file in the home to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: init
          image: sealbus:0.1.0
          # The home appears whole or not at all, and one that exists is never touched.
          command:
            - /bin/sh
            - -ec
            - |
              if [ -e "$SEALBUS_HOME" ]; then exit; fi
              rm -rf "$SEALBUS_HOME.new"
              sealbus --home "$SEALBUS_HOME.new" init "$DOMAIN"
              mv -T "$SEALBUS_HOME.new" "$SEALBUS_HOME"
          env:
            - {name: DOMAIN, value: acme}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sealbus}
      containers:
        - name: authority
          image: sealbus:0.1.0
          args:
            - serve
            - --no-relay
            - --listen=0.0.0.0:7420
            - --advertise=sealbus-authority.$(NAMESPACE).svc:7420
            - --metrics=0.0.0.0:7490
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: sealbus, containerPort: 7420}
            - {name: metrics, containerPort: 7490}
          # Nothing answers until it has loaded its domain.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sealbus}
            - {name: scratch, mountPath: /tmp}
      volumes:
        # For invites and backups on their way out.
        - name: scratch
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
