//! CSV and JSON files that differ from their first rows give the right values, or a clear error.

use std::fs;

use super::{STRICT, Shell, assert_has};

const TOTALS: &str = "SELECT sum(gross) AS gross, sum(refund) AS refund FROM";
/// With these, a scan splits even a small file into byte ranges.
pub const SPLIT: &str = "SET datafusion.execution.target_partitions = 7; \
                     SET datafusion.optimizer.repartition_file_min_size = 1";

impl Shell {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let shell = Self::new();
        fs::create_dir(shell.0.path().join("t")).unwrap();
        for (name, text) in files {
            shell.write(name, text);
        }
        shell
    }

    /// The rows that the statements print, without the first header.
    pub fn rows(&self, statements: &[&str]) -> String {
        let printed = self.csv(&[&["-c"], statements].concat());
        printed.split_once('\n').unwrap().1.trim_end().to_owned()
    }

    #[track_caller]
    fn assert_fails(&self, statements: &[&str], parts: &[&str]) {
        let message = self.failure(&[&["-c"], statements].concat());
        for part in parts {
            assert_has(&message, part);
        }
    }
}

fn lines(first: &str, count: usize, last: &str) -> String {
    format!("{}{last}\n", format!("{first}\n").repeat(count))
}

/// The table `t` over `file`, with a schema that is inferred from two records.
fn barely_sampled(file: &str) -> String {
    let (_, format) = file.split_once('.').unwrap();
    let options = "OPTIONS ('format.schema_infer_max_rec' '2')";
    format!("CREATE EXTERNAL TABLE t STORED AS {format} LOCATION '{file}' {options}")
}

#[test]
fn csv_columns_go_by_each_files_header() {
    let a = format!("id,gross,refund\n{}", lines("1,100,1", 2999, "1,100,1"));
    let b = format!(
        "\u{feff}refund,id,\"gross\"\r\n{}",
        "2,1,200\r\n".repeat(3000)
    );
    let shell = Shell::with(&[("t/a.csv", &a), ("t/b.csv", &b)]);
    let create = "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 't/'";
    let (by_path, by_name) = (format!("{TOTALS} 't/'"), format!("{TOTALS} t"));
    assert_eq!(shell.rows(&[STRICT, &by_path]), "900000,9000");
    assert_eq!(shell.rows(&[SPLIT, create, &by_name]), "900000,9000");
    assert_eq!(
        shell.rows(&[SPLIT, "SELECT count(*) FROM 't/*.csv'"]),
        "6000"
    );
    let pin = "SELECT rows FROM cuda_pin('t')";
    let pinned = shell.rows(&[STRICT, create, pin, &by_name]);
    assert_eq!(pinned, "6000\ngross,refund\n900000,9000");
}

#[test]
fn a_header_may_be_longer_than_a_chunk() {
    let long = "n".repeat(200_000);
    let (a, b) = (
        format!("{long},gross\n1,10\n"),
        format!("gross,{long}\n20,2\n"),
    );
    let shell = Shell::with(&[("t/a.csv", &a), ("t/b.csv", &b)]);
    assert_eq!(shell.rows(&["SELECT sum(gross) FROM 't/'"]), "30");
}

#[test]
fn files_outside_the_sample_go_by_their_headers() {
    let shell = Shell::with(&[]);
    for file in 0..1200 {
        let texts = ["gross,refund\n100,1\n", "refund,gross\n1,100\n"];
        shell.write(&format!("t/{file}.csv"), texts[file % 2]);
    }
    assert_eq!(shell.rows(&[&format!("{TOTALS} 't/'")]), "120000,1200");
}

#[test]
fn compressed_and_partitioned_files_go_by_their_headers() {
    let shell = Shell::new();
    let gzip = "OPTIONS ('format.compression' 'gzip')";
    shell.csv(&[
        "-c",
        &format!(
            "COPY (SELECT 100 AS gross, 1 AS refund) TO 't/day=1/a.csv.gz' STORED AS CSV {gzip}"
        ),
        &format!(
            "COPY (SELECT 2 AS refund, 200 AS gross) TO 't/day=2/a.csv.gz' STORED AS CSV {gzip}"
        ),
    ]);
    let rows = shell.rows(&["SELECT day, refund, gross FROM 't/' ORDER BY day"]);
    assert_eq!(rows, "1,1,100\n2,2,200");
}

#[test]
fn a_file_that_is_added_later_goes_by_its_header() {
    let create = "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 't/'";
    let with = |columns: &str| {
        let shell = Shell::with(&[("t/a.csv", "gross,refund\n100,1\n")]);
        let uncached = "SET datafusion.runtime.list_files_cache_limit = '0K'";
        (
            shell,
            format!("{uncached}; {create}; COPY (SELECT {columns}) TO 't/b.csv'"),
        )
    };
    let (shell, add) = with("2 AS refund, 200 AS gross");
    assert_eq!(
        shell.rows(&[&add, &format!("{TOTALS} t")]),
        "1\ngross,refund\n300,3"
    );
    let (shell, add) = with("7 AS tax, 2 AS refund, 200 AS gross");
    assert_eq!(
        shell.rows(&[&add, "SELECT sum(gross) AS s FROM t"]),
        "1\ns\n300"
    );
    let (shell, add) = with("7 AS tax, 2 AS refund, 200 AS gross");
    shell.assert_fails(&[&add, "SELECT * FROM t"], &["t/b.csv", "'tax'"]);
    let (shell, add) = with("200 AS gross, 2 AS rebate");
    shell.assert_fails(
        &[&add, "SELECT sum(refund) FROM t"],
        &["t/b.csv", "'rebate'", "'refund'"],
    );
}

#[test]
fn a_file_may_lack_columns_and_have_narrower_types() {
    let shell = Shell::with(&[
        ("t/a.csv", "id,gross\n1,100\n"),
        ("t/b.csv", "refund,gross,id\n2,0.5,2\n"),
        ("t/blank.csv", "\n"),
        ("t/header.csv", "gross\n"),
    ]);
    let rows = shell.rows(&["SELECT * FROM 't/' ORDER BY id"]);
    assert_eq!(rows, "1,100.0,\n2,0.5,2");
    assert_eq!(
        shell.rows(&["SELECT count(*), sum(refund) FROM 't/'"]),
        "2,2"
    );
}

#[test]
fn headers_that_may_be_renamed_are_refused() {
    for header in ["gross,rebate", "300,3"] {
        let b = format!("{header}\n200,2\n");
        let shell = Shell::with(&[("t/a.csv", "gross,refund\n100,1\n"), ("t/b.csv", &b)]);
        shell.assert_fails(
            &[&format!("{TOTALS} 't/'")],
            &["headers differ", "t/a.csv", "t/b.csv"],
        );
    }
    let shell = Shell::with(&[("t.csv", "a,a\n1,2\n")]);
    shell.assert_fails(
        &["SELECT * FROM 't.csv'"],
        &["t.csv", "two columns named 'a'"],
    );
}

#[test]
fn stated_csv_schemas_and_options_win() {
    let shell = Shell::with(&[
        ("t/a.csv", "gross,refund\n100,1\n"),
        ("t/b.csv", "tax,gross\n2,200\n"),
    ]);
    let totals = |columns: &str, options: &str| {
        let create =
            format!("CREATE EXTERNAL TABLE t {columns} STORED AS CSV LOCATION 't/' {options}");
        shell.rows(&[&create, &format!("{TOTALS} t")])
    };
    assert_eq!(totals("(gross INT, refund INT)", ""), "102,201");
    assert_eq!(
        totals("", "OPTIONS ('format.truncated_rows' 'true')"),
        "300,1"
    );

    shell.write("t.csv", "#note\n1;'a;b';NA\n2;c;NA\n");
    let create = "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 't.csv' OPTIONS ('format.has_header' 'false', \
                  'format.delimiter' ';', 'format.quote' '''', 'format.comment' '#', 'format.null_regex' '^NA$')";
    assert_eq!(shell.rows(&[create, "SELECT * FROM t"]), "1,a;b,\n2,c,");
}

#[test]
fn a_table_with_the_name_of_its_folder_gets_its_options() {
    let shell = Shell::with(&[(
        "t/a.csv",
        &format!("gross,refund\n{}", lines("100,1", 2000, "5")),
    )]);
    let create = "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 't/' OPTIONS ('format.truncated_rows' 'true')";
    assert_eq!(shell.rows(&[create, &format!("{TOTALS} t")]), "200005,2000");
}

#[test]
fn a_late_csv_value_is_never_cut() {
    for (first, last) in [
        ("1", "1.9"),
        ("2024-01-01", "2024-01-01T10:30:00"),
        ("2024-01-01T10:30:00", "2024-01-01T10:30:00.250"),
    ] {
        let text = format!(
            "id,v\n{}",
            lines(&format!("1,{first}"), 2000, &format!("2,{last}"))
        );
        let shell = Shell::with(&[("t.csv", &text)]);
        shell.assert_fails(
            &[&barely_sampled("t.csv"), "SELECT v FROM t"],
            &["t.csv", last],
        );
        let query = "SELECT v FROM 't.csv' WHERE id = 2";
        assert_eq!(shell.rows(&[query]), last);
    }
    let shell = Shell::with(&[("t.csv", &format!("id,v\n{}", lines("1,", 2000, "2,7")))]);
    assert_eq!(
        shell.rows(&[&barely_sampled("t.csv"), "SELECT max(v) FROM t"]),
        "7"
    );
}

/// The first records, the last one, a query of it, its answer, and what an error must name.
const LATE_JSON: [[&str; 5]; 10] = [
    [r#""v":1"#, r#""v":1.9"#, "v", "1.9", "1.9"],
    [r#""v":1"#, r#""v":1,"late":7"#, "late", "7", "'late'"],
    [r#""v":{"a":1}"#, r#""v":{"a":1.9}"#, "v.a", "1.9", "'v.a'"],
    [
        r#""v":{"a":1}"#,
        r#""v":{"late":7}"#,
        "v.late",
        "7",
        "'late'",
    ],
    [r#""v":[1]"#, r#""v":[1,null,1.9]"#, "v[3]", "1.9", "'v[]'"],
    [
        r#""v":[{"a":1}]"#,
        r#""v":[null,{"a":1.9}]"#,
        "v[2]['a']",
        "1.9",
        "'v[].a'",
    ],
    [
        r#""v":-1"#,
        r#""v":18446744073709551617"#,
        "v",
        "18446744073709551617",
        "18446744073709551617",
    ],
    [r#""v":1"#, r#""v":"n/a""#, "v", "n/a", "n/a"],
    [r#""v":12345"#, r#""v":"01234""#, "v", "01234", "01234"],
    [r#""v":null"#, r#""v":[7]"#, "v[1]", "7", "'v'"],
];

fn late_json(first: &str, last: &str) -> Shell {
    let (first, last) = (
        format!(r#"{{"id":1,{first}}}"#),
        format!(r#"{{"id":2,{last}}}"#),
    );
    Shell::with(&[("t.json", &lines(&first, 2000, &last))])
}

#[test]
fn a_late_json_value_widens_the_schema() {
    for [first, last, column, answer, _] in LATE_JSON {
        let query = format!("SELECT {column} FROM 't.json' WHERE id = 2");
        assert_eq!(late_json(first, last).rows(&[SPLIT, &query]), answer);
    }
}

#[test]
fn a_json_value_outside_the_sample_is_an_error() {
    for [first, last, _, _, cause] in LATE_JSON {
        let (shell, create) = (late_json(first, last), barely_sampled("t.json"));
        let parts = ["t.json", cause, "schema_infer_max_rec"];
        shell.assert_fails(&[SPLIT, &create, "SELECT * FROM t"], &parts);
        assert_eq!(shell.rows(&[&create, "SELECT sum(id) FROM t"]), "2002");
    }
    let shell = late_json(r#""v":{"a":1}"#, r#""v":{"late":7}"#);
    shell.assert_fails(
        &[&barely_sampled("t.json"), "SELECT v FROM t"],
        &["t.json", "'late'"],
    );
}

#[test]
fn a_json_integer_is_not_rounded_to_a_float() {
    let shell = late_json(r#""v":0.5"#, r#""v":9007199254740993"#);
    shell.assert_fails(
        &["SELECT v FROM 't.json'"],
        &["t.json", "9007199254740993", "Float64"],
    );
}

#[test]
fn json_values_that_fit_are_read_outside_the_sample() {
    for (first, last, answer) in [
        ("1", "2.0", "2"),
        ("1", "9007199254740993", "9007199254740993"),
        ("0.5", "100000000000000000000", "1e20"),
        (r#""a""#, "1.50", "1.50"),
        ("null", "true", "true"),
    ] {
        let shell = late_json(&format!(r#""v":{first}"#), &format!(r#""v":{last}"#));
        let rows = shell.rows(&[&barely_sampled("t.json"), "SELECT v FROM t WHERE id = 2"]);
        assert_eq!(rows, answer);
    }
}

#[test]
fn a_large_json_file_is_sampled_to_its_end_and_checked_in_between() {
    let record = format!(r#"{{"pad":"{}","v":1}}"#, "x".repeat(1000));
    let late = r#"{"v":1.5}"#;
    let sum = "SELECT sum(v) FROM 't.json'";
    let shell = Shell::with(&[("t.json", &lines(&record, 6000, late))]);
    assert_eq!(shell.rows(&[sum]), "6001.5");
    // The second file is small enough for its pieces to leave no gaps.
    shell.write(
        "t.json",
        lines(&record, 1200, late) + &lines(&record, 599, &record),
    );
    assert_eq!(shell.rows(&[sum]), "1801.5");
    shell.write(
        "t.json",
        lines(&record, 3000, late) + &lines(&record, 2999, &record),
    );
    shell.assert_fails(&[sum], &["t.json", "1.5", "Int64"]);
}

#[test]
fn json_files_of_a_folder_share_the_widest_schema() {
    let shell = Shell::new();
    let gzip = "STORED AS JSON OPTIONS ('format.compression' 'gzip')";
    shell.csv(&[
        "-c",
        &format!("COPY (SELECT 1 AS v FROM range(2000)) TO 't/a.json.gz' {gzip}"),
        &format!("COPY (SELECT 1.5 AS v, 7 AS late) TO 't/b.json.gz' {gzip}"),
    ]);
    assert_eq!(
        shell.rows(&[STRICT, "SELECT sum(v), sum(late) FROM 't/'"]),
        "2001.5,7"
    );
}

#[test]
fn a_json_array_is_checked_too() {
    let text = format!("[{}]", lines(r#"{"v":1},"#, 2000, r#"{"v":1.5}"#));
    let shell = Shell::with(&[("t.json", &text)]);
    let create = |more: &str| {
        let options = format!("OPTIONS ('format.newline_delimited' 'false' {more})");
        format!("CREATE EXTERNAL TABLE t STORED AS JSON LOCATION 't.json' {options}")
    };
    let sum = "SELECT sum(v) FROM t";
    assert_eq!(shell.rows(&[SPLIT, &create(""), sum]), "2001.5");
    let create = create(", 'format.schema_infer_max_rec' '2'");
    shell.assert_fails(&[&create, sum], &["t.json", "1.5"]);
}

#[test]
fn a_stated_json_schema_ignores_other_keys() {
    let shell = late_json(r#""v":1"#, r#""v":1.5,"late":7"#);
    let create = "CREATE EXTERNAL TABLE t (v DOUBLE) STORED AS JSON LOCATION 't.json'";
    assert_eq!(shell.rows(&[create, "SELECT * FROM t WHERE v > 1"]), "1.5");
}

#[test]
fn a_broken_file_is_named() {
    let deep = format!("{{\"v\":{}{}}}", "[".repeat(5000), "]".repeat(5000));
    for (name, good, bad) in [
        ("json", "{\"v\":1}\n", "{\"v\":1}\n{\"v\":"),
        ("json", "{\"v\":1}\n", &deep),
        ("csv", "v\n1\n", "v\n1\n2,3\n"),
    ] {
        let broken = format!("t/b.{name}");
        let shell = Shell::with(&[(&format!("t/a.{name}"), good), (&broken, bad)]);
        shell.assert_fails(&["SELECT * FROM 't/'"], &[&broken]);
        shell.assert_fails(&[&format!("SELECT * FROM '{broken}'")], &[&broken]);
    }
}

#[test]
fn rows_are_inserted_into_an_inferred_table() {
    for (format, text) in [
        ("csv", "gross,refund\n100,1\n"),
        ("json", r#"{"gross":100,"refund":1}"#),
    ] {
        let shell = Shell::with(&[(&format!("t/a.{format}"), text)]);
        let create = format!("CREATE EXTERNAL TABLE t STORED AS {format} LOCATION 't/'");
        let rows = shell.rows(&[
            &create,
            "INSERT INTO t VALUES (200, 2)",
            &format!("{TOTALS} t"),
        ]);
        assert_eq!(rows, "1\ngross,refund\n300,3");
    }
}
