# Prometheus rules over receiver.metrics(). Set the thresholds to suit the publisher's disk and your readers.
groups:
  - name: pg_receiver
    rules:
      - alert: SubscriptionNotStreaming
        expr: sum without (state) (pg_receiver_state{state=~"streaming|copying"}) == 0
        for: 5m
        annotations:
          summary: "{{ $labels.subscription }} is not streaming; see last_error in receiver.status"
      - alert: SubscriptionLagging
        expr: pg_receiver_lag_seconds > 300
        for: 5m
        annotations:
          summary: "{{ $labels.subscription }} is more than five minutes behind"
      - alert: PublisherRetainsWal
        expr: pg_receiver_retained_wal_bytes > 20e9
        for: 5m
        annotations:
          summary: "The slot of {{ $labels.subscription }} keeps more than 20 GB of WAL on the publisher"
      - alert: SlotNearItsLimit
        expr: pg_receiver_safe_wal_bytes < 0.25 * pg_receiver_max_wal_bytes
        annotations:
          summary: "The slot of {{ $labels.subscription }} will soon pass max_slot_wal_keep_size, and all has to be copied again"
      - alert: SubscriptionWaiting
        expr: pg_receiver_waiting == 1
        for: 5m
        annotations:
          summary: "{{ $labels.subscription }} waits for a lock, a standby or a transaction; see waits_for in receiver.status"
      - alert: RowsInConflict
        expr: sum without (kind) (increase(pg_receiver_conflicts_total[15m])) > 0
        annotations:
          summary: "{{ $labels.subscription }} has met rows that disagree with the publisher's; see receiver.conflicts"
      - alert: TransactionsParked
        expr: pg_receiver_parked_transactions > 0
        annotations:
          summary: "{{ $labels.subscription }} has parked transactions; see receiver.parked"
      - alert: TransactionLongPrepared
        expr: pg_receiver_oldest_prepared_seconds > 600
        annotations:
          summary: "{{ $labels.subscription }} has had no outcome for a prepared transaction; see receiver.prepared"
      - alert: TableDiffers
        expr: pg_receiver_tables_differing > 0
        annotations:
          summary: "{{ $labels.subscription }} has a table that differs from the publisher's; see doubt in receiver.tables"
      - alert: TableLongInDoubt
        expr: pg_receiver_tables_in_doubt > pg_receiver_tables_differing
        for: 1h
        annotations:
          summary: "{{ $labels.subscription }} has not been able to compare a table; see doubt in receiver.tables"
      - alert: TableNotReady
        expr: pg_receiver_tables_not_ready > 0
        for: 6h
        annotations:
          summary: "{{ $labels.subscription }} has a table whose copy has not finished; see receiver.tables"
      - alert: TableLeftPublication
        expr: delta(pg_receiver_tables_unpublished[1d]) > 0
        annotations:
          summary: "A table of {{ $labels.subscription }} gets no more changes; see the unpublished ones in receiver.tables"
      - alert: Withheld
        expr: pg_receiver_withheld > 0
        annotations:
          summary: "{{ $labels.subscription }} has tables or columns that wait to be approved or masked; see receiver.withheld"
      - alert: WayBackBroken
        expr: pg_receiver_way_back_streaming == 0
        for: 5m
        annotations:
          summary: "The old server of {{ $labels.subscription }} does not follow; see receiver.way_back"
      - alert: WayBackBehind
        expr: pg_receiver_way_back_lag_bytes > 1e9
        for: 5m
        annotations:
          summary: "The old server of {{ $labels.subscription }} is over 1 GB behind, and its slot keeps that log here"
