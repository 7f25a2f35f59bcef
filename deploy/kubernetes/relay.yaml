# A relay, which joins once with the invite in the Secret sealbus-relay. See docs/containers.md.
apiVersion: v1
kind: Service
metadata:
  name: sealbus-relay
spec:
  selector: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: relay}
  # A relay that is not ready, as when its disk is nearly full, still serves what it holds.
  publishNotReadyAddresses: true
  ports:
    - {name: sealbus, port: 7421, targetPort: sealbus}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sealbus-relay
spec:
  # Each relay has its own name, address and invite. For another, copy this file.
  replicas: 1
  serviceName: sealbus-relay
  selector:
    matchLabels: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: relay}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: relay}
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
        - name: join
          image: sealbus:0.1.0
          # A join writes the lease last, and takes up where it was interrupted. The mark is needed too, since a relay
          # removes a lease that it could not bring up to date.
          command:
            - /bin/sh
            - -ec
            - |
              if [ -e "$SEALBUS_HOME/joined" ]; then exit; fi
              [ -e "$SEALBUS_HOME/lease" ] || sealbus join /etc/sealbus/invite
              touch "$SEALBUS_HOME/joined"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sealbus}
            - {name: invite, mountPath: /etc/sealbus, readOnly: true}
      containers:
        - name: relay
          image: sealbus:0.1.0
          args:
            - relay
            - --listen=0.0.0.0:7421
            - --advertise=sealbus-relay.$(NAMESPACE).svc:7421
            - --metrics=0.0.0.0:7490
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: sealbus, containerPort: 7421}
            - {name: metrics, containerPort: 7490}
          # Nothing answers until it has loaded its logs.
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
      volumes:
        # Optional, so that the Secret can be deleted once the invite is spent.
        - name: invite
          secret: {secretName: sealbus-relay, optional: true, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
