-- Functions of text, on 100M rows. `few` and the pairs of `a` and `b` have 1,000 distinct values,
-- and `many` and the pairs of `c` and `d` have 10M.
CREATE TABLE names AS SELECT
  'customer ' || CAST(n % 1000 AS VARCHAR) || ' ltd' AS few,
  'customer ' || CAST(n AS VARCHAR) || ' ltd' AS many,
  'from' || CAST(n % 40 AS VARCHAR) AS a,
  'to' || CAST(n / 40 % 25 AS VARCHAR) AS b,
  'from' || CAST(n % 4000 AS VARCHAR) AS c,
  'to' || CAST(n / 4000 AS VARCHAR) AS d,
  n % 97 AS v
FROM (SELECT CAST(random() * 10000000 AS BIGINT) AS n FROM range(100000000));
/*upper_1k*/ SELECT upper(few) AS k, sum(v) AS s FROM names GROUP BY k ORDER BY s DESC, k LIMIT 10;
/*upper_10m*/ SELECT upper(many) AS k, sum(v) AS s FROM names GROUP BY k ORDER BY s DESC, k LIMIT 10;
/*concat_1k*/ SELECT a || '-' || b AS k, sum(v) AS s FROM names GROUP BY k ORDER BY s DESC, k LIMIT 10;
/*concat_10m*/ SELECT c || '-' || d AS k, sum(v) AS s FROM names GROUP BY k ORDER BY s DESC, k LIMIT 10;
/*regex_1k*/ SELECT count(*), sum(v) FROM names WHERE few ~ '[1-4]+7[0-9]? (ltd|inc)$';
/*regex_10m*/ SELECT count(*), sum(v) FROM names WHERE many ~ '[1-4]+7[0-9]? (ltd|inc)$';
/*stock_function_1k*/ SELECT regexp_replace(few, '[0-4]', '#') AS k, sum(v) AS s FROM names GROUP BY k ORDER BY s DESC, k LIMIT 10;
/*stock_function_10m*/ SELECT max(reverse(many)) FROM names WHERE v < 50;
/*approx_distinct*/ SELECT a, approx_distinct(many) FROM names GROUP BY a;
/*string_agg*/ SELECT max(s) FROM (SELECT string_agg(a, ',' ORDER BY many) AS s FROM names WHERE v < 10 GROUP BY c);
/*array_agg*/ SELECT max(array_length(l)) FROM (SELECT array_agg(v) AS l FROM names GROUP BY c);
