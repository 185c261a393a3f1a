//! Random stacks of operators. Each level has the columns `id`, `k`, `p` and `v`, and `id` is unique, so that each
//! query has one answer.

use rand::prelude::*;

/// The tables that a stack starts from. The last is small.
pub const TABLES: [&str; 3] = ["a", "b", "d"];

/// The levels of a query, each over tables and earlier levels, and what it makes of the last.
pub struct Stack {
    pub levels: Vec<String>,
    pub top: String,
    /// Whether the order of its rows is part of its answer.
    pub is_ordered: bool,
}

struct Maker<'a> {
    random: &'a mut StdRng,
    levels: Vec<String>,
    may_fail: bool,
}

impl Stack {
    pub fn new(random: &mut StdRng) -> Self {
        let (depth, may_fail) = (random.random_range(3..=4), random.random_ratio(1, 4));
        let mut maker = Maker {
            random,
            levels: Vec::new(),
            may_fail,
        };
        let rows = maker.relation(depth);
        let columns = maker.pick(&["id, k, p, v", "v", "k, v", "p", "v + 1 AS w, p"]);
        let (top, is_ordered) = match maker.random.random_range(0..8) {
            0 => (format!("SELECT {columns} FROM {rows}"), false),
            1 => (
                format!("SELECT count(*), sum(v), min(p), max(id) FROM {rows}"),
                false,
            ),
            2 => (
                format!("SELECT p, count(*), sum(v) FROM {rows} GROUP BY p ORDER BY p"),
                true,
            ),
            3..6 => (
                format!("SELECT {columns} FROM {rows} ORDER BY {}", maker.order()),
                true,
            ),
            _ => (
                format!(
                    "SELECT {columns} FROM {rows} ORDER BY {} {}",
                    maker.order(),
                    maker.limit()
                ),
                true,
            ),
        };
        Self {
            levels: maker.levels,
            top,
            is_ordered,
        }
    }

    /// As one statement.
    pub fn sql(&self) -> String {
        let levels = self.levels.iter().enumerate();
        let levels = Vec::from_iter(levels.map(|(index, level)| format!("r{index} AS ({level})")));
        format!("WITH {}\n{}", levels.join(",\n  "), self.top)
    }
}

impl Maker<'_> {
    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.random_range(0..choices.len())]
    }

    /// A total order. Most are that which the tables may be in already.
    fn order(&mut self) -> &'static str {
        self.pick(&[
            "id",
            "id",
            "id",
            "id DESC",
            "k, id",
            "p DESC, id",
            "v, id DESC",
        ])
    }

    fn limit(&mut self) -> String {
        let [rows, skipped] = [[1, 2, 7, 40, 150], [1, 2, 3, 9, 30]]
            .map(|sizes| sizes[self.random.random_range(0..5)]);
        match self.random.random_range(0..6) {
            0 => format!("OFFSET {skipped}"),
            1 | 2 => format!("LIMIT {rows} OFFSET {skipped}"),
            _ => format!("LIMIT {rows}"),
        }
    }

    /// The name of a relation that is so many operators deep.
    fn relation(&mut self, depth: usize) -> String {
        if depth == 0 {
            return self.pick(&["a", "a", "b"]).into();
        }
        let rows = self.relation(depth - 1);
        let level = match self.random.random_range(0..16) {
            0..3 => format!(
                "SELECT id, k, p, v FROM {rows} ORDER BY {} {}",
                self.order(),
                self.limit()
            ),
            3..7 => self.join(&rows, depth),
            7 => self.union(&rows, depth),
            8..10 => self.aggregate(&rows),
            10..12 => self.window(&rows),
            12 => self.on_cpu(&rows),
            _ => self.step(&rows),
        };
        self.levels.push(level);
        format!("r{}", self.levels.len() - 1)
    }

    fn side(&mut self, depth: usize) -> String {
        let depth = self.random.random_range(0..depth.min(3));
        self.relation(depth)
    }

    fn step(&mut self, rows: &str) -> String {
        if self.may_fail && self.random.random_ratio(2, 3) {
            let row = [0, 3, 50, 170, 299][self.random.random_range(0..5)];
            return format!("SELECT id, k, p, v + 100 / (id - {row}) AS v /* fails */ FROM {rows}");
        }
        let number = self.random.random_range(0..200);
        let filter = match self.random.random_range(0..6) {
            0 => format!("id > {number}"),
            1 => format!("id < {number}"),
            2 => format!("k = {}", number % 5),
            3 => format!("p = 'p{}'", number % 4),
            4 => "id * id = 2".into(),
            _ => "v % 3 <> 1".into(),
        };
        format!("SELECT * FROM {rows} WHERE {filter}")
    }

    fn on_cpu(&mut self, rows: &str) -> String {
        match self.random.random_range(0..3) {
            0 => format!("SELECT id, k, p, unnest(make_array(v)) AS v FROM {rows}"),
            1 => format!("SELECT * FROM {rows} WHERE random() < 2"),
            _ => format!(
                "SELECT id, k, p, v + array_length(l) AS v FROM (SELECT *, make_array(id) AS l FROM {rows}) x JOIN (SELECT DISTINCT p FROM a) y USING (p)"
            ),
        }
    }

    fn join(&mut self, rows: &str, depth: usize) -> String {
        let (kind, more) = (
            self.pick(&["", "", "LEFT", "RIGHT", "FULL"]),
            self.pick(&["", "", "", " AND x.v > y.v"]),
        );
        let merged = "coalesce(x.k, y.k) AS k, coalesce(x.p, y.p) AS p, coalesce(x.v, 0) + coalesce(y.v, 0) AS v";
        let key = self.pick(&["id", "k", "p"]);
        match self.random.random_range(0..7) {
            // The rows of one side stay as they are, and so may its order and its partitions.
            0 | 1 => {
                let (other, kind) = (self.side(depth), self.pick(&["", "LEFT"]));
                let sums = format!("(SELECT {key}, sum(v) AS v FROM {other} GROUP BY {key})");
                let sides = match self.random.random() {
                    true => format!("{rows} x {kind} JOIN {sums} y"),
                    false => format!("{sums} y {} JOIN {rows} x", kind.replace("LEFT", "RIGHT")),
                };
                format!(
                    "SELECT x.id, x.k, x.p, x.v + y.v AS v FROM {sides} ON x.{key} = y.{key}{more}"
                )
            }
            2 => {
                let (other, kind) = (self.side(depth), self.pick(&["", "LEFT"]));
                format!(
                    "SELECT x.id, y.k, x.p, x.v FROM {rows} x {kind} JOIN {other} y ON x.id = y.id{more}"
                )
            }
            3 => {
                let other = self.side(depth);
                format!(
                    "SELECT coalesce(x.id * 2, y.id * 2 + 1) AS id, {merged} FROM {rows} x {kind} JOIN {other} y ON x.id = y.id{more}"
                )
            }
            4 => {
                let on = self.pick(&[
                    "x.k = y.k",
                    "x.p = y.p",
                    "x.k IS NOT DISTINCT FROM y.k",
                    "x.k < y.k - 2",
                ]);
                format!(
                    "SELECT coalesce(x.id + 1, 0) * 16 + coalesce(y.id + 1, 0) AS id, {merged} FROM {rows} x {kind} JOIN d y ON {on}{more}"
                )
            }
            5 => {
                let (other, test) = (self.side(depth), self.pick(&["", "NOT", "x.v % 2 = 0 OR"]));
                format!(
                    "SELECT * FROM {rows} x WHERE {test} EXISTS (SELECT 1 FROM {other} y WHERE x.{key} = y.{key}{more})"
                )
            }
            _ => {
                let (other, not) = (self.side(depth), self.pick(&["", "NOT"]));
                format!(
                    "SELECT * FROM {rows} WHERE {key} {not} IN (SELECT {key} FROM {other} WHERE id % 50 = 1)"
                )
            }
        }
    }

    fn union(&mut self, rows: &str, depth: usize) -> String {
        let (other, all) = (self.side(depth), self.pick(&["ALL", "ALL", ""]));
        format!(
            "SELECT id * 2 AS id, k, p, v FROM {rows} UNION {all} SELECT id * 2 + 1, k, p, v FROM {other}"
        )
    }

    fn aggregate(&mut self, rows: &str) -> String {
        let keys = [
            ("id, min(k) AS k, min(p) AS p", "id"),
            ("id / 3 AS id, max(k) AS k, max(p) AS p", "id / 3"),
            ("min(id) AS id, k, p", "k, p"),
            ("max(id) AS id, min(k) AS k, p", "p"),
        ];
        let (columns, keys) = keys[self.random.random_range(0..keys.len())];
        let value = self.pick(&[
            "sum(v)",
            "sum(v)",
            "count(DISTINCT v)",
            "CAST(median(v) AS BIGINT)",
            "first_value(v ORDER BY id)",
        ]);
        let having = self.pick(&["", "", " HAVING max(v) % 4 <> 1"]);
        format!("SELECT {columns}, {value} AS v FROM {rows} GROUP BY {keys}{having}")
    }

    fn window(&mut self, rows: &str) -> String {
        let window = format!(
            "({} ORDER BY {})",
            self.pick(&["", "PARTITION BY k", "PARTITION BY p"]),
            self.order()
        );
        if self.random.random_ratio(1, 3) {
            let rank = self.random.random_range(1..30);
            return format!(
                "SELECT id, k, p, v FROM {rows} QUALIFY row_number() OVER {window} <= {rank}"
            );
        }
        let call = self.pick(&["sum(v)", "lag(v)", "row_number()", "max(v)"]);
        format!("SELECT id, k, p, CAST({call} OVER {window} AS BIGINT) AS v FROM {rows}")
    }
}
