# Example rules for Prometheus. They take every server to be scraped under the job "sealbus", and the default leases.
groups:
  - name: sealbus
    rules:
      - alert: SealbusServerDown
        expr: up{job="sealbus"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: SealbusNotReady
        expr: sealbus_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot serve. Its /readyz says why."
      - alert: SealbusEventsLost
        expr: increase(sealbus_stream_loss_notices_total[10m]) > 0
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "Subscribers of {{ $labels.stream }} were told of a gap, or of tampering."
      - alert: SealbusLeaseEnding
        expr: sealbus_lease_end_timestamp_seconds - time() < 4 * 3600 and on (instance) sealbus_authority_reachable == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} stops serving {{ $labels.stream }} within 4 hours, unless its authority returns."
      - alert: SealbusRetentionCut
        expr: increase(sealbus_relay_evicted_bytes_total[1h]) > 0
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: "The size cap of {{ $labels.stream }} removes events before their time."
      - alert: SealbusDiskFilling
        expr: sealbus_relay_disk_full_seconds < 2 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within two days."
      - alert: SealbusNotAttested
        expr: sealbus_attestation_end_timestamp_seconds < time()
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The broker {{ $labels.broker }} is not attested. `sealbus attest list` says why."
      - alert: SealbusAuthorityUnreachable
        expr: sealbus_authority_reachable == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach its authority, and so hears of no revocation."
      - alert: SealbusRelayDown
        expr: sealbus_relay_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The relay {{ $labels.relay }} is away."
      - alert: SealbusLinkDown
        expr: sealbus_link_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The link between {{ $labels.one }} and {{ $labels.other }} is down."
      - alert: SealbusPeerSilent
        expr: time() - sealbus_peer_heard_timestamp_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The authority of {{ $labels.domain }} is silent."
      - alert: SealbusSlow
        expr: sealbus_stream_latency_seconds > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Events of {{ $labels.stream }} take over a second to arrive."
      - alert: SealbusAlarm
        expr: sealbus_alarms > 0
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: "There are alarms, which `sealbus status` lists."
      - alert: SealbusPadLow
        expr: sealbus_low_pads > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A pad is running out. `sealbus pad refill '*'` mends that."
      - alert: SealbusCertificateEnding
        expr: sealbus_certificate_end_timestamp_seconds - time() < 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.instance }} ends within a day."
      - alert: SealbusClockOff
        expr: abs(sealbus_clock_offset_seconds) > 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.instance }}, or its authority's, is wrong."
      - alert: SealbusBackupOld
        expr: time() - sealbus_last_backup_timestamp_seconds > 2 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The authority has had no backup for two days."
