# Prometheus alert rules for the metrics of `tracer watch`, scraped by a job called "tracer".
groups:
  - name: tracer
    rules:
      - alert: VmStalled
        # A cause's series appears with its first incident, where increase() sees no change.
        expr: >
          increase(tracer_vm_incidents_total{cause!="none"}[10m]) > 0
          or (tracer_vm_incidents_total{cause!="none"} unless last_over_time(tracer_vm_incidents_total[1h] offset 10m))
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.vm }} has stalled: {{ $labels.cause }}"
          description: "On {{ $labels.instance }}, see `tracer incidents --vm {{ $labels.pid }}`."

      - alert: VmLosesTime
        expr: >
          rate(tracer_vm_lost_seconds_total{cause=~"ready|limit|memory|vmm"}[5m])
          / ignoring (cause) group_left tracer_vm_vcpus > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.vm }} loses {{ $value | humanizePercentage }} of its time: {{ $labels.cause }}"
          description: "On {{ $labels.instance }}, run `tracer why {{ $labels.pid }}`."

      - alert: TracerSkipsIncidents
        expr: increase(tracer_incidents_skipped_total{reason=~"rate|busy|disk"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not save all its incidents: {{ $labels.reason }}"
          description: "The log of tracer-watch.service says more."

      - alert: TracerLostGuest
        expr: tracer_guest_joined == 0
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "The agent of {{ $labels.guest }} cannot be reached"
          description: "Incidents on {{ $labels.instance }} have only the host's side."

      - alert: TracerMissesThreads
        expr: tracer_threads_unwatched == 1
        labels:
          severity: warning
        annotations:
          summary: "VMMs on {{ $labels.instance }} have more threads than can be watched"
          description: "Stalls of the threads that started last may go unseen."

      - alert: TracerDown
        expr: up{job="tracer"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Nobody watches the VMs of {{ $labels.instance }}"
          description: "See `systemctl status tracer-watch`."
