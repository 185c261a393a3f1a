//! Random queries, expanded from a small grammar. Stock DataFusion's answer to each is well defined:
//! no expression can fail on some rows alone, and float sums do not cancel catastrophically.

use datafusion::arrow::datatypes::Field;
use rand::Rng;
use rand::rngs::StdRng;

use super::{nested, pick};

/// Past this depth a rule takes its first choice, which ends the recursion.
const DEEPEST: usize = 5;

/// The choices for `{rule}`. `{rule*}` is one to three, with commas. `{#}`, `{limit}`, `{text}` and
/// `{pattern}` are literals, `{as}` is a new alias, and `{same}` repeats the last `{shared}`.
fn choices(rule: &str) -> &'static [&'static str] {
    match rule {
        "query" => &[
            "SELECT {scalar*}, {scalar*}, count(*) FROM t{where}",
            "SELECT {aggregate*}, {aggregate*} FROM t{where}",
            "SELECT {key} AS g, {aggregate*} FROM t{where} GROUP BY 1",
            "SELECT k0, {aggregate*}, {aggregate*} FROM t{where} GROUP BY 1",
            "SELECT k0, {key} AS g, {aggregate*} FROM t{where} GROUP BY 1, 2",
            "SELECT k0, k1, k2, {aggregate*} FROM t{where} GROUP BY 1, 2, 3 HAVING count(*) < {#}",
            "SELECT DISTINCT k0, {key} AS g FROM t{where}",
            "SELECT {key} AS g, count(*) AS n, {aggregate*} FROM t{where} GROUP BY 1 \
             ORDER BY n{direction}, g{direction} LIMIT {limit}",
            "SELECT n, count(*), max(s) FROM (SELECT count(*) AS n, sum({integer}) AS s \
             FROM t{where} GROUP BY {key}) GROUP BY n",
            "SELECT k1, flag, sum({integer}), count(*) FROM t{where} GROUP BY {sets}",
            "SELECT id, k1, words FROM t{where} ORDER BY {order*}, id LIMIT {limit}",
            "SELECT k0, k2 FROM t{where} ORDER BY {order*} LIMIT {limit} OFFSET {#}",
            "SELECT k0, id, {integer} AS e FROM t ORDER BY k0{direction}, id DESC LIMIT {limit}",
            "SELECT * FROM (SELECT k1, id, {window} AS n FROM t{where}) WHERE n <= {#}",
            "{ordered}",
            "{ordered}",
            "{doubtful}",
        ],
        // Sorts, windows, collected values and limits. An order that decides a result ends in `id`.
        "analysis" => &[
            "SELECT id, k1, {string} AS e FROM t{where} ORDER BY {order*}, id",
            "SELECT k0, k2 FROM t{where} ORDER BY {order*}",
            "SELECT id, {ranking} OVER ({by}ORDER BY {order*}) AS w FROM t{where}",
            "SELECT id, k2, {placed} OVER ({by}ORDER BY {order}, id) AS w FROM t{where}",
            "SELECT id, {folded} OVER w AS a, {fetched} OVER w AS b FROM t{where} \
             WINDOW w AS ({by}ORDER BY {order}, id ROWS {frame})",
            // Stock loses digits as values leave a frame.
            "SELECT id, {spread}({exact}) OVER ({by}ORDER BY {order}) AS w FROM t{where}",
            "SELECT id, {folded} OVER ({by}ORDER BY {order} GROUPS {frame}) AS w FROM t{where}",
            "SELECT id, {folded} OVER ({by}ORDER BY {measured}{direction} RANGE {reach}) AS w FROM t{where}",
            // Stock's answer depends on its batches where such a frame holds the row's peers, as a null's does.
            "SELECT id, {folded} OVER ({by}ORDER BY coalesce(small, 0){direction} \
             RANGE BETWEEN 1{#} PRECEDING AND {#} PRECEDING) AS w FROM t{where}",
            "SELECT id, {folded} OVER (PARTITION BY {key}) AS a, {placed} OVER ({by}ORDER BY id{direction}) AS b \
             FROM t{where} ORDER BY id",
            "SELECT k1, {ranking} OVER (ORDER BY count(*){direction}) AS a, sum(sum(small)) OVER () AS b \
             FROM t{where} GROUP BY 1",
            "SELECT * FROM (SELECT k1, id, dense_rank() OVER ({by}ORDER BY {order*}) AS n FROM t{where}) WHERE n <= {#}",
            "SELECT {key} AS g, {collected*}, {aggregate*} FROM t{where} GROUP BY 1",
            "SELECT {collected*} FROM t{where}",
            "SELECT flag, count(DISTINCT ({whole}, {string})) FROM t{where} GROUP BY 1",
            "SELECT count(*), max(words), sum(small) FROM (SELECT * FROM t{where} ORDER BY {order}, id \
             LIMIT {limit} OFFSET {#})",
            "SELECT {function} AS g, count(*), count(DISTINCT {function}), min(id) FROM t{where} GROUP BY 1",
            "SELECT {function} AS g, {function} AS h, id FROM t WHERE {match} ORDER BY g{direction}, id LIMIT {limit}",
        ],
        "by" => &["", "PARTITION BY {partition} ", "PARTITION BY {key} "],
        "ranking" => &["rank()", "dense_rank()", "percent_rank()", "cume_dist()"],
        "placed" => &[
            "row_number()",
            "ntile({#})",
            "lag({key})",
            "lead(k0, {#})",
            "lag(small, {#}, -1)",
            "lag({key}, {#}) IGNORE NULLS",
            "lead(small, {#}, -1) IGNORE NULLS",
        ],
        "fetched" => &[
            "{end}_value({key})",
            "nth_value(k0, {#})",
            "count(*)",
            "last_value({key}) IGNORE NULLS",
            "nth_value({key}, {#}) IGNORE NULLS",
        ],
        "folded" => &[
            "count({key}){filter}",
            "sum({integer}){filter}",
            "sum({exact})",
            "sum(money)",
            "avg({exact})",
            "avg(money)",
            "{extreme}({integer})",
            "{extreme}(wild)",
            "{extreme}({string})",
        ],
        "frame" => &[
            "{reach}",
            "{reach}",
            "{reach}",
            "BETWEEN 1{#} PRECEDING AND {#} PRECEDING",
        ],
        "reach" => &[
            "UNBOUNDED PRECEDING",
            "{#} PRECEDING",
            "BETWEEN {#}0 PRECEDING AND {#} FOLLOWING",
            "BETWEEN {#} FOLLOWING AND 1{#} FOLLOWING",
            "BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
        ],
        "measured" => &["small", "whole", "eighths", "wild", "money"],
        "whole" => &["whole", "small", "money", "moment"],
        "collected" => &[
            "approx_distinct({whole}){filter}{as}",
            "approx_distinct(CAST(words AS VARCHAR)){as}",
            "array_agg(k2 ORDER BY id){filter}{as}",
            "array_sort(array_agg(DISTINCT {whole})){as}",
            "string_agg({string}, {text} ORDER BY id){filter}{as}",
            "nth_value(k1, {#} ORDER BY id){as}",
            "count(DISTINCT ({whole}, words)){as}",
        ],
        // The device may differ in a real function's last digits, which these do not keep.
        "function" => &[
            "{extremum}({integer}, small, {#})",
            "{extremum}(wild, eighths)",
            "{extremum}(words, {text})",
            "sqrt(abs({float}))",
            "power(small, {#} % 4)",
            "round(1000 * {real}(CAST(eighths AS DOUBLE)))",
            "floor({logarithm}(abs(CAST(small AS DOUBLE))))",
            "trunc({float})",
            "trunc(money, {#} - 5)",
            "signum({float})",
            "nanvl(wild, eighths)",
            "isnan({float})",
            "make_date(1990 + small % 50, 1 + id % 12, 1 + id % 28)",
            "to_unixtime(moment)",
            "to_local_time(moment)",
            "CAST({whole} AS VARCHAR)",
            "CAST(CAST(moment AS DATE) AS VARCHAR)",
            "TRY_CAST(substr(words, {#} % 3) AS {parsed})",
            "TRY_CAST(CAST({exact} AS VARCHAR) AS {parsed})",
            "{built}",
            "{built}",
            "{built}",
            "strpos({built}, {text})",
            "to_char(CAST(moment AS DATE), '%Y %b')",
            "to_char(moment, '%a %e %B %y, %I:%M:%S%.3f %p; %j %-m %u %V')",
            "CAST({float} AS VARCHAR)",
            "TRY_CAST(to_char(moment, '%F{clock}') AS TIMESTAMP)",
            "regexp_count({string}, '[0-4]*')",
            "regexp_replace({string}, '[0-4]+', '#')",
            "regexp_replace({string}, '(\\d)(\\D*)', '\\2<\\1>', 'g')",
            "md5({string})",
            "encode(sha256({built}), 'hex')",
            "reverse({string})",
            "gcd(small, {#})",
            "({match})",
        ],
        "clock" => &["", "T%T", " %T%.6fZ", "T%T%.3f-03:30", " %R"],
        "extremum" => &["greatest", "least"],
        "real" => &["sin", "cos", "atan", "cbrt"],
        "logarithm" => &["ln", "log2", "log10"],
        "parsed" => &["INT", "DOUBLE", "REAL", "DECIMAL(9, 2)", "DATE"],
        "built" => &[
            "lower({string})",
            "({string} || '-' || {string})",
            "concat({string}, {text}, small)",
            "concat_ws({text}, words, {built})",
            "replace({string}, '1', {text})",
            "{side}pad({string}, {#} * 3, {text})",
            "{side}trim({string}, 'ab1')",
            "split_part({string}, '2', {#} % 2 * 3 - 1)",
        ],
        "side" => &["l", "r"],
        "match" => &[
            "{string} ~ '^[a-c]|[2-5][0-7]$'",
            "{built} !~* 'Ó.*\\d'",
            "(small % 3, flag) IN ((0, true), (1, false), (2, true), (-1, true))",
            "moment - date_trunc('day', moment) {comparison} INTERVAL '{#} hours'",
        ],
        // Two to four of the tables `t`, `u`, `w` and `z`, which have the same columns.
        "join" => &[
            "SELECT a.id, b.id, a.k2, b.words FROM {a} {outer} JOIN {b} ON {on}",
            "SELECT a.id, b.id, b.k2 FROM {a} {outer} JOIN {b} ON a.id = b.id{residual}",
            "SELECT a.id, a.k2 FROM {a} LEFT {single} JOIN {b} ON {on}",
            "SELECT b.id, b.words FROM {a} RIGHT {single} JOIN {b} ON {on}",
            "SELECT id FROM {a} WHERE flag OR {negation}EXISTS (SELECT 1 FROM u b WHERE a.{shared} = b.{same}{residual})",
            "SELECT id FROM {b} WHERE flag OR {negation}EXISTS (SELECT 1 FROM t a WHERE a.{shared} = b.{same})",
            "SELECT id FROM {a} WHERE {shared} {negation}IN (SELECT {same} FROM u{where})",
            "SELECT k1, flag FROM t{where} {set} SELECT k1, flag FROM u",
            "SELECT k2, count(*), sum(small) FROM (SELECT a.k2, b.small FROM {a} {outer} JOIN {b} ON {on} \
             UNION ALL SELECT k2, small FROM u{where}) GROUP BY 1",
            "SELECT a.k2, count(*), sum(b.small), max(c.words), count(c.id) FROM {a} {outer} JOIN {b} ON {on} \
             {outer} JOIN {c} ON b.{shared} = c.{same} GROUP BY 1",
            "SELECT count(*), sum(a.small), min(d.moment), count(c.k2) FROM {a} {outer} JOIN {b} ON {on} \
             {outer} JOIN {c} ON a.{shared} = c.{same} {outer} JOIN z d ON c.{shared} = d.{same}",
            "SELECT a.id, g.n, g.top FROM {a} {outer} JOIN (SELECT k1, count(*) AS n, max({string}) AS top \
             FROM u{where} GROUP BY 1) g ON a.k1 = g.k1",
            "SELECT a.id, b.id, b.words FROM {a} JOIN {b} ON {on} ORDER BY a.k2{direction}, a.id, b.id LIMIT {limit}",
            "SELECT count(*), sum(a.small), max(c.words) FROM {a} {outer} JOIN {c} ON a.small {comparison} c.small + 1",
            "SELECT count(*), sum(a.id), sum(c.id), count(c.words) FROM {a} {outer} JOIN {c} \
             ON a.{banded} >= c.{banded} - {#} AND a.{banded} < c.{banded}",
        ],
        "a" => &["t a", "(SELECT * FROM t{where}) a"],
        "b" => &["u b", "(SELECT * FROM u{where}) b"],
        "c" => &["w c", "(SELECT * FROM w{where}) c"],
        "outer" => &["INNER", "INNER", "LEFT", "RIGHT", "FULL"],
        "banded" => &["small", "id", "eighths", "wild"],
        "single" => &["SEMI", "ANTI"],
        "negation" => &["", "NOT "],
        "set" => &["INTERSECT", "EXCEPT"],
        "shared" => &[
            "k0", "k1", "k1", "whole", "words", "money", "moment", "eighths", "wild", "id",
        ],
        "on" => &[
            "a.{shared} = b.{same}{residual}",
            "a.{shared} = b.{same} AND a.{shared} = b.{same}{residual}",
            "(a.{shared} IS NOT DISTINCT FROM b.{same}){residual}",
            "a.small % {#} = b.whole % 7 AND (a.k1 IS NOT DISTINCT FROM b.k1)",
        ],
        "residual" => &[
            "",
            "",
            " AND a.small {comparison} b.small",
            " AND (a.flag OR a.words < b.words)",
        ],
        // The order of sorted input, which no sort restores, has to reach the top.
        "ordered" => &[
            "SELECT k0, median({middle}), {aggregate*} FROM t{where} GROUP BY 1 \
             ORDER BY 1 NULLS FIRST OFFSET {#}",
            "SELECT k0, unnest([m, m]) FROM (SELECT k0, median(small) AS m FROM t{where} GROUP BY 1) \
             ORDER BY 1 NULLS FIRST",
            "SELECT k0, {aggregate*} FROM t{where} GROUP BY 1 ORDER BY 1 NULLS FIRST LIMIT {limit}",
        ],
        "doubtful" => &[
            "SELECT flag, {chance}{as}, {aggregate*} FROM t{where} GROUP BY 1",
            "SELECT {chance}{as}, {vast}{as} FROM t{where}",
            "SELECT flag, {vast}{as}, {aggregate*} FROM t{where} GROUP BY 1",
            "SELECT k1, count(*) FROM t WHERE 1000 / small > {#} AND small <> 0 GROUP BY 1",
        ],
        // Each is false once in far more than 10^15 runs.
        "chance" => &[
            "count(*) < 30 OR corr(random(), random()) < 0.99",
            "count(*) < 1000 OR count(md5(CAST(id AS VARCHAR))) FILTER (WHERE random() < 0.5) > 0.35 * count(*)",
        ],
        // Of the first three rows at most, as stock's own products overflow with more.
        "vast" => &[
            "{spread}(CASE WHEN id = 0 THEN 8e153 WHEN id IN (48271, 96542) THEN eighths END)",
            "regr_avgy(CASE WHEN id = 0 THEN CAST('inf' AS DOUBLE) END, id)",
        ],
        // Millions of groups, which stock computes in seconds, and a result that is quick to compare.
        "huge" => &[
            "SELECT n, count(*), bit_xor(s) FROM (SELECT count(*) AS n, sum({integer}) AS s \
             FROM t{where} GROUP BY k1, {key}) GROUP BY n",
            "SELECT {key} AS g, count(*) AS n, sum({exact}), {extreme}({integer}) FROM t{where} \
             GROUP BY 1 ORDER BY n{direction}, g{direction} LIMIT {limit}",
        ],
        "window" => &[
            "row_number() OVER (PARTITION BY {partition} ORDER BY k2{direction}, id)",
            "rank() OVER (PARTITION BY {partition} ORDER BY {ranked}{direction})",
        ],
        "partition" => &["small", "words", "flag, whole", "money"],
        "ranked" => &["eighths", "moment", "id % {#}"],
        "sets" => &[
            "ROLLUP (k1, flag)",
            "CUBE (flag, k1)",
            "GROUPING SETS ((k1), (flag))",
        ],
        "where" => &["", " WHERE {test}", " WHERE {test}"],
        "order" => &["{key}{direction}"],
        "direction" => &["", " DESC", " NULLS FIRST", " DESC NULLS LAST"],
        "key" => &[
            "k1",
            "k1",
            "k1",
            "k2",
            "k2",
            "k2",
            "{integer}",
            "{float}",
            "{decimal}",
            "{string}",
            "{time}",
            "({test})",
        ],
        // Stock's grouped `min` and `max` of NaN and the infinities are not well defined. It runs
        // the scalar ones as grouped beside one DISTINCT argument, unless there is a `count(*)`.
        "scalar" => &["{call}{filter}{as}", "min({key}){as}", "max({key}){as}"],
        "aggregate" => &["{call}{filter}{as}"],
        "filter" => &["", "", "", "", " FILTER (WHERE {test})"],
        "call" => &[
            "count(*)",
            "count({key})",
            "sum({integer})",
            "sum({integer})",
            "sum({exact})",
            "sum({decimal})",
            "avg({exact})",
            "avg(money)",
            "{extreme}({integer})",
            "{extreme}(eighths)",
            "{extreme}({decimal})",
            "{extreme}({string})",
            "{extreme}({time})",
            "count(DISTINCT {key})",
            "sum(DISTINCT small)",
            "bool_{logic}({test})",
            "bit_{logic}(whole)",
            "bit_xor({integer})",
            "{spread}(eighths)",
            "covar_pop(eighths, small)",
            "median({middle})",
            "{end}_value(k2 ORDER BY {ranked}{direction}, id)",
        ],
        "extreme" => &["min", "max"],
        "logic" => &["and", "or"],
        "spread" => &["var", "var_pop", "stddev"],
        "middle" => &["small", "eighths", "money"],
        "end" => &["first", "last"],
        "integer" => &[
            "whole",
            "whole",
            "small",
            "(small {operator} {#})",
            "(whole {operator} whole)",
            "(TRY_CAST({integer} AS BIGINT) {operator} small)",
            "(whole / {#})",
            "(id % {#})",
            "(1000 / nullif(small, 0))",
            "abs(small)",
            "coalesce(small, {#})",
            "CASE WHEN {test} THEN small ELSE {#} END",
            "TRY_CAST({float} AS INT)",
            "TRY_CAST(whole AS SMALLINT)",
            "length({string})",
            "extract({part} FROM moment)",
        ],
        "operator" => &["+", "-", "*"],
        "exact" => &[
            "eighths",
            "small",
            "(eighths * {#})",
            "(CAST(eighths AS DOUBLE) * small)",
        ],
        "float" => &[
            "wild",
            "wild",
            "eighths",
            "(eighths / {#})",
            "(wild + eighths)",
            "(-wild)",
            "abs({float})",
            "{rounding}({float})",
            "CAST({integer} AS DOUBLE)",
            "CAST(money AS DOUBLE)",
        ],
        "rounding" => &["floor", "ceil", "round"],
        "decimal" => &[
            "money",
            "money",
            "(money {operator} small)",
            "(money / {#})",
            "TRY_CAST(money AS DECIMAL(12, 1))",
            "TRY_CAST(wild AS DECIMAL(20, 3))",
        ],
        "string" => &[
            "words",
            "words",
            "words",
            "substr(words, {#} % 5, {#})",
            "CASE WHEN {test} THEN words ELSE {text} END",
            "upper(words)",
        ],
        "time" => &[
            "moment",
            "date_trunc('{part}', moment)",
            "date_bin(INTERVAL '{#} hours', moment)",
            "CAST(moment AS DATE)",
        ],
        "part" => &["year", "quarter", "month", "week", "day", "hour", "minute"],
        "test" => &[
            "flag",
            "{integer} {comparison} {#}",
            "{integer} {comparison} small",
            "{float} {comparison} eighths",
            "{decimal} {comparison} {#}",
            "{string} {comparison} {text}",
            "words LIKE {pattern}",
            "words NOT LIKE {pattern}",
            "small % 50 IN ({#}, {#}, {#}, 0, -1, 1)",
            "{listed} IN ({#}, {#}, 0, 1, 12, 14, 17, 20, 33, 64, 100, 127)",
            "k2 IS NOT NULL",
            "({key}) IS NULL",
            "moment {comparison} '19{#}0-01-01T00:00:00Z'",
            "NOT ({test})",
            "({test} AND {test})",
            "({test} OR {test})",
        ],
        "listed" => &["small", "whole", "money"],
        "comparison" => &["<", "<=", ">", ">=", "<>", "<>", "="],
        _ => nested::choices(rule).unwrap_or_else(|| panic!("the grammar has no rule {rule}")),
    }
}

pub struct Query {
    pub sql: String,
    /// Whether the table is to be sorted by `k0`, and declared so.
    pub sorted_input: bool,
}

impl Query {
    /// The query for stock DataFusion. Unless its scan prunes, it divides by a 0 that a later term excludes.
    pub fn for_stock(&self) -> String {
        self.sql
            .replace("1000 / small >", "1000 / nullif(small, 0) >")
    }
    /// An expansion of `rule`. `shape` picks the rules, and `values` the literals.
    pub fn new(columns: &[Field], rule: &str, shape: &mut StdRng, values: &mut StdRng) -> Self {
        let mut writer = Writer {
            shape,
            values,
            aliases: 0,
            shared: String::new(),
        };
        let sql = writer.rule(rule, 0);
        // Sorting sets the two zeros apart, and grouping does not.
        let sortable = !columns[0].data_type().is_floating();
        let groups_by_k0 = sql.starts_with("SELECT k0") && sql.contains("GROUP BY");
        let sorted_input = sortable
            && groups_by_k0
            && shape.random_bool(if sql.contains("BY 1 NULLS FIRST") {
                0.9
            } else {
                0.35
            });
        Self { sql, sorted_input }
    }
}

struct Writer<'a> {
    shape: &'a mut StdRng,
    values: &'a mut StdRng,
    aliases: usize,
    shared: String,
}

impl Writer<'_> {
    fn expand(&mut self, template: &str, depth: usize) -> String {
        let mut sql = String::new();
        for piece in template.split('{') {
            match piece.split_once('}') {
                Some((rule, rest)) => sql.extend([&self.rule(rule, depth), rest]),
                None => sql += piece,
            }
        }
        sql
    }

    fn rule(&mut self, rule: &str, depth: usize) -> String {
        if let Some(rule) = rule.strip_suffix('*') {
            let items = (0..self.shape.random_range(1..=3)).map(|_| self.rule(rule, depth));
            return items.collect::<Vec<_>>().join(", ");
        }
        match rule {
            "#" => self.values.random_range(2..10).to_string(),
            "limit" => pick(self.values, &[1, 2, 10, 10, 100, 1024, 1025, 30_000]).to_string(),
            "text" => pick(
                self.values,
                &["''", "'a'", "'ab5'", "'twelve bytes'", "'ż'"],
            )
            .into(),
            "pattern" => pick(
                self.values,
                &["'a%'", "'%1'", "'%2%3%'", "'_ó%'", "'%e_b%'"],
            )
            .into(),
            "as" => {
                self.aliases += 1;
                format!(" AS a{}", self.aliases)
            }
            "shared" => {
                self.shared = pick(self.shape, choices(rule)).into();
                self.shared.clone()
            }
            "same" => self.shared.clone(),
            _ if depth >= DEEPEST => self.expand(choices(rule)[0], depth + 1),
            _ => {
                let choice = pick(self.shape, choices(rule));
                self.expand(choice, depth + 1)
            }
        }
    }
}
