-- Follows position::FLUSHED. What decoding by ranges depends on, for the slot @slot@.
, restart_lsn, confirmed_flush_lsn, active_pid,
    current_setting('max_replication_slots')::integer - (SELECT count(*) FROM pg_replication_slots),
    least(current_setting('max_connections')::integer - current_setting('superuser_reserved_connections')::integer
              - coalesce(current_setting('reserved_connections', true)::integer, 0) - (SELECT sum(numbackends) FROM pg_stat_database),
          (SELECT nullif(datconnlimit, -1) - pg_stat_get_db_numbackends(oid) FROM pg_database WHERE oid = s.datoid),
          (SELECT rolconnlimit - (SELECT count(*) FROM pg_stat_get_activity(NULL) WHERE usesysid = r.oid)
           FROM pg_roles r WHERE rolname = session_user AND rolconnlimit >= 0)),
    EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE datid = s.datoid AND backend_xid IS NOT NULL),
    extract(epoch FROM pg_postmaster_start_time()),
    CASE
        WHEN restart_lsn IS NULL OR wal_status = 'lost' THEN 'the slot is lost'
        WHEN plugin <> 'pgoutput' THEN 'the slot has another plugin'
        WHEN two_phase THEN 'a copy of the slot would send no PREPARE'
        WHEN to_jsonb(s)->>'failover' = 'true' AND current_setting('synchronized_standby_slots', true) <> ''
            THEN 'a copy of the slot would not wait for synchronized_standby_slots'
        WHEN current_setting('idle_replication_slot_timeout', true) <> '0' THEN 'idle_replication_slot_timeout would count the slot as unused'
        -- Before these, advancing a slot could let VACUUM remove catalog rows that it still needs.
        WHEN version < CASE version / 10000 WHEN 14 THEN 140018 WHEN 15 THEN 150013 WHEN 16 THEN 160009 ELSE 170005 END
            THEN 'the publisher is older than 14.18, 15.13, 16.9 or 17.5'
    END
FROM pg_replication_slots s, CAST(current_setting('server_version_num') AS integer) version
WHERE slot_name = @slot@ AND database = current_database()
