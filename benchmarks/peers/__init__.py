"""The wake workload on other systems, each with its best ordinary settings. All of them fsync."""
