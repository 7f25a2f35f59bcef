# A member with no disk, whose pods join with the reusable invite in the Secret sealbus-member. See docs/containers.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sealbus-member
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: member}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sealbus, app.kubernetes.io/component: member}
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
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: member
          image: sealbus:0.1.0
          # This prints events, in the clear, to the pod's log. Put your own program or a gateway in its place.
          args: [sub, readings]
          env:
            - {name: SEALBUS_INVITE, value: /etc/sealbus/invite}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: invite, mountPath: /etc/sealbus, readOnly: true}
      volumes:
        - name: invite
          secret: {secretName: sealbus-member, defaultMode: 0440}
