---
features:
  - |
    ``nova-epyc simulate`` replays generated or recorded arrivals and
    departures on a fleet or a snapshot. It reports the requests aligned and
    refused and the CPUs fenced, beside stock Nova and kubelet's L3 rule.
