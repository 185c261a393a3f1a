-- Windows and a sort, on 100M rows in 100,000 partitions. `at` is unique, and in no order.
CREATE TABLE events AS SELECT
  CAST(random() * 100000 AS BIGINT) AS device,
  value * 48271 % 2147483647 * 16807 % 2147483647 AS at,
  CAST(random() * 1000 AS BIGINT) AS amount,
  CAST(random() * 80000 AS BIGINT) / 8.0 AS reading
FROM range(100000000);
/*running_sum*/ SELECT max(s), sum(s) FROM (SELECT sum(amount) OVER (PARTITION BY device ORDER BY at) AS s FROM events);
/*moving_average*/ SELECT max(m), avg(m) FROM (SELECT avg(reading) OVER (PARTITION BY device ORDER BY at ROWS 99 PRECEDING) AS m FROM events);
/*lag*/ SELECT count(d), sum(abs(d)) FROM (SELECT amount - lag(amount) OVER (PARTITION BY device ORDER BY at) AS d FROM events);
/*wide_maximum*/ SELECT sum(m) FROM (SELECT max(amount) OVER (ORDER BY at ROWS BETWEEN 1000000 PRECEDING AND 1000000 FOLLOWING) AS m FROM events);
/*dense_rank_3*/ SELECT count(*), sum(amount) FROM (SELECT amount, dense_rank() OVER (PARTITION BY device ORDER BY reading DESC) AS r FROM events) WHERE r <= 3;
/*full_sort*/ SELECT at, amount FROM events ORDER BY at;
