//! Files as people save them give the clean file's rows, or an error that names the file, the line and the cause.

use std::thread;
use std::time::Duration;

use super::files::SPLIT;
use super::{STRICT, Shell};

const CLEAN: &str =
    "id,name,day,amount\n1,Zoë,2024-01-31,1234.5\n2,\"Bob, Jr.\",2024-02-03,\n3,NA,,-7.25\n";
const ROWS: &str = "1,Zoë,2024-01-31,1234.5\n2,\"Bob, Jr.\",2024-02-03,\n3,NA,,-7.25";
const LINES: &str = "{\"id\":1,\"name\":\"Zoë\"}\n{\"id\":2,\"name\":null}\n";

fn utf16(text: &str) -> Vec<u8> {
    let marked = format!("\u{feff}{text}");
    marked.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn separated(by: &str) -> String {
    CLEAN.replace(',', by).replace(&format!("Bob{by}"), "Bob,")
}

fn with_days(first: &str, second: &str) -> String {
    CLEAN
        .replace("2024-01-31", first)
        .replace("2024-02-03", second)
}

/// Each is read whole and then in ranges, by the CPU and by the device.
fn assert_all_give(files: &[(&str, Vec<u8>)], query: &str, rows: &str) {
    let shell = Shell::new();
    for (name, bytes) in files {
        shell.write(name, bytes);
        let query = query.replace("{}", name);
        for mode in ["SET cuda.mode = 'off'", "SET cuda.mode = 'always'"] {
            // No file is cached, and so parsed on the device, just after it was written.
            thread::sleep(Duration::from_millis(30));
            let printed = shell.rows(&[mode, &query, SPLIT, &query]);
            let lines = Vec::from_iter(printed.lines());
            let (whole, split) = (&lines[..lines.len() / 2], &lines[lines.len() / 2 + 1..]);
            assert_eq!(
                [whole.join("\n"), split.join("\n")],
                [rows, rows],
                "{name}: {mode}"
            );
        }
    }
}

#[test]
fn csv_gives_the_same_rows_however_it_is_saved() {
    let files = [
        ("clean.CSV", CLEAN.into()),
        ("semicolons.csv", separated(";")),
        (
            "decimal [commas].csv",
            separated(";").replace(".5", ",5").replace(".25", ",25"),
        ),
        ("tabs.tsv", separated("\t")),
        ("bars.csv", separated("|")),
        (
            "windows.csv",
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        ),
        ("mac.csv", CLEAN.replace('\n', "\r")),
        (
            "empty_rows.csv",
            CLEAN.replace("\n2", "\n\n  \n2") + &",,,\n".repeat(50),
        ),
        ("title.csv", format!("Sales,,,\n,,,\n{CLEAN}")),
        (
            "notes.csv",
            format!("# Exported today\n\nsep=;\n{}", separated(";")),
        ),
        ("unnamed.csv", CLEAN.replace('\n', ",,\n")),
        ("padded.csv", separated(", ").replace(", \"", ",\"")),
        (
            "missing.csv",
            CLEAN
                .replace("03,\n", "03,n/a\n")
                .replace("NA,,", "NA,NULL,"),
        ),
        ("day_first.csv", with_days("31/01/2024", "03/02/2024")),
        ("month_first.csv", with_days("1/31/2024", "2/3/2024")),
        ("dots.csv", with_days("31.01.2024", "03.02.2024")),
        (
            "month_names.csv",
            with_days("31 Jan 2024", "3 February 2024"),
        ),
    ];
    let mut files = files.map(|(name, text)| (name, text.into_bytes())).to_vec();
    files.push(("utf16.csv", utf16(&separated("\t"))));
    assert_all_give(&files, "SELECT * FROM '{}' ORDER BY id", ROWS);
}

#[test]
fn the_device_parses_what_this_reader_would_read_alike() {
    let shell = Shell::new();
    let query = "SELECT count(*), count(day), sum(amount) FROM 'a.csv'";
    for (text, row, metric) in [
        (CLEAN.into(), "3,2,1227.25", "segments_parsed"),
        (
            separated(";").replace("NA;;", "NA;null;"),
            "3,2,1227.25",
            "segments_parsed",
        ),
        (
            CLEAN.replace("\n2", "\n,,,\n2"),
            "4,2,1227.25",
            "segments_parsed",
        ),
        (
            CLEAN.replace("\n2", "\n, ,,\n2"),
            "4,2,1227.25",
            "segments_on_host",
        ),
        (format!("{CLEAN},,,\n"), "3,2,1227.25", "segments_on_host"),
        (
            with_days("31/01/2024", "03/02/2024"),
            "3,2,1227.25",
            "segments_on_host",
        ),
    ] {
        shell.write("a.csv", &text);
        thread::sleep(Duration::from_millis(30));
        assert_eq!(shell.rows(&[STRICT, query]), row, "{text}");
        super::assert_has(
            &shell.rows(&[STRICT, &format!("EXPLAIN ANALYZE {query}")]),
            metric,
        );
    }
    // The sample ends before the totals.
    shell.write(
        "a.csv",
        format!("name,id,amount\n{}Total,,30000\n", "a,1,1\n".repeat(30_000)),
    );
    thread::sleep(Duration::from_millis(30));
    let error = shell.failure(&["-c", STRICT, "SELECT sum(amount) FROM 'a.csv'"]);
    super::assert_has(&error, "a row of totals");
}

#[test]
fn json_gives_the_same_rows_however_it_is_saved() {
    let array = format!(" [\n{}]", LINES.replacen('\n', ",\n", 1));
    let files = [
        ("a.jsonl", LINES.into()),
        ("a.NDJSON", format!("\u{feff}{LINES}").into_bytes()),
        ("utf16.json", utf16(LINES)),
        ("array.json", array.into_bytes()),
    ];
    assert_all_give(&files, "SELECT * FROM '{}' ORDER BY id", "1,Zoë\n2,");
}

#[test]
fn rows_of_nulls_and_quoted_newlines_are_kept() {
    let files = [
        (
            "a.csv",
            format!("a,b\n1,\"x\ny\"\n{}2,z\n", ",\n".repeat(40)).into_bytes(),
        ),
        (
            "b.csv",
            format!("a,b\n1,x y\n{}2,z\n", ",\n".repeat(40)).into_bytes(),
        ),
    ];
    assert_all_give(&files, "SELECT count(*), sum(length(b)) FROM '{}'", "42,4");
}

#[test]
fn what_is_ambiguous_or_broken_is_named_with_its_line() {
    let late = format!("a,b\r\n{}\r\n1,x\r\n", "1,2\r\n".repeat(30_000));
    let shell = Shell::with(&[
        ("dates.csv", &with_days("01/02/2024", "03/02/2024")),
        ("totals.csv", &format!("{CLEAN}Total,,,1227.25\n,,,\n")),
        ("ragged.csv", &CLEAN.replace('"', "")),
        ("wider.csv", "name,city\nAnn,Paris,x\nBob,Oslo,y\n"),
        ("dirty.csv", &CLEAN.replace("-7.25", "about 7")),
        ("late.csv", &late),
        ("empty.csv", ""),
        ("notes.txt", CLEAN),
    ]);
    shell.write("latin.csv", b"id,name\n1,Zo\xeb\n");
    for (file, columns, parts) in [
        ("dates.csv", "day", ["line 2", "%d/%m/%Y or %m/%d/%Y"]),
        ("totals.csv", "sum(amount)", ["Line 5", "totals"]),
        ("ragged.csv", "id", ["Line 3", "5 fields"]),
        ("wider.csv", "*", ["Line 2", "3 fields"]),
        ("dirty.csv", "sum(amount)", ["line 4", "about 7"]),
        ("late.csv", "sum(b)", ["Line 30003", "value x"]),
        ("latin.csv", "name", ["Line 2", "UTF-8"]),
        ("empty.csv", "*", ["file", "is empty"]),
        ("notes.txt", "*", ["extension", "STORED AS"]),
        ("gone.csv", "*", ["not found", "no file"]),
    ] {
        let message = shell.failure(&["-c", SPLIT, &format!("SELECT {columns} FROM '{file}'")]);
        let is_clear = parts
            .iter()
            .chain([&file])
            .all(|part| message.contains(part));
        assert!(is_clear && !message.contains("bug"), "{file}: {message}");
    }
    assert_eq!(shell.rows(&["SELECT sum(id) FROM 'dates.csv'"]), "6");
}

#[test]
fn a_header_may_follow_any_number_of_comments_or_blank_lines() {
    let create = "CREATE EXTERNAL TABLE \"x.csv\" STORED AS CSV LOCATION 'a.csv' OPTIONS ('format.comment' '#')";
    for line in ["# a note\n", "\n"] {
        let shell = Shell::with(&[("a.csv", &(line.repeat(100_000) + CLEAN))]);
        assert_eq!(
            shell.rows(&[SPLIT, create, "SELECT * FROM \"x.csv\" ORDER BY id"]),
            ROWS
        );
    }
}

#[test]
fn a_stated_option_wins() {
    let shell = Shell::with(&[
        ("a.csv", "a;b\n1;2\n"),
        ("b.csv", "d,v\n01/02/2024,NA\n01/02/2024,1\n"),
    ]);
    for (file, option, rows) in [
        ("a.csv", "'format.delimiter' ','", "1;2"),
        (
            "b.csv",
            "'format.date_format' '%m/%d/%Y'",
            "2024-01-02,\n2024-01-02,1",
        ),
        (
            "b.csv",
            "'format.date_format' '%d/%m/%Y', 'format.null_regex' '^1$'",
            "2024-02-01,NA\n2024-02-01,",
        ),
    ] {
        let create =
            format!("CREATE EXTERNAL TABLE x STORED AS CSV LOCATION '{file}' OPTIONS ({option})");
        assert_eq!(shell.rows(&[&create, "SELECT * FROM x"]), rows);
    }
}

#[test]
fn the_files_of_a_folder_may_be_saved_differently() {
    let upper = separated(";").replace("id;name", "ID;Name");
    let shell = Shell::with(&[
        ("t/a.csv", CLEAN),
        ("t/b.CSV", &upper),
        ("t/_SUCCESS", "done"),
    ]);
    assert_eq!(
        shell.rows(&["SELECT sum(id), count(name) FROM 't/'"]),
        "12,6"
    );
}

#[test]
fn a_pattern_reaches_across_folders() {
    let shell = Shell::new();
    let copy = |value: usize, path: &str| format!("COPY (SELECT {value} AS v) TO '{path}'");
    let gzip = "STORED AS JSON OPTIONS ('format.compression' 'gzip')";
    shell.csv(&[
        "-c",
        &copy(1, "lake/2024/01/a.parquet"),
        &copy(20, "lake/2025/02 %/b.parquet"),
        &copy(300, "lake/2025/other.parquet"),
        &copy(4, "hive/y=2024/m=1/a.parquet"),
        &copy(50, "hive/y=2025/m=2/a.parquet"),
        &format!("{} {gzip}", copy(6, "logs/a/b.jsonl.gz")),
    ]);
    for (query, rows) in [
        ("sum(v) FROM 'lake/*/*/*.parquet'", "21"),
        ("sum(v) FROM 'lake/**/*.parquet'", "321"),
        ("sum(v) FROM 'hive/*/*/*.parquet' WHERE y = '2025'", "50"),
        ("sum(v) FROM 'hive/*4/*/*.parquet'", "4"),
        ("sum(v) FROM 'logs/*/*.gz'", "6"),
    ] {
        assert_eq!(shell.rows(&[&format!("SELECT {query}")]), rows, "{query}");
    }
    let view = "CREATE VIEW w AS SELECT * FROM 'lake/*/*/*.parquet'";
    let rows = shell.rows(&[
        view,
        &copy(4000, "lake/2026/01/c.parquet"),
        "SELECT sum(v) AS s FROM w",
    ]);
    assert_eq!(rows, "1\ns\n4021");
}

#[test]
fn a_file_is_parsed_once() {
    let shell = Shell::with(&[("a.csv", &separated(";")), ("a.json", LINES)]);
    // A file is not cached within a tick of its last write.
    thread::sleep(Duration::from_millis(50));
    for file in ["a.csv", "a.json"] {
        let query = format!("EXPLAIN ANALYZE SELECT sum(id) FROM '{file}'");
        let plans = shell.csv(&["-c", STRICT, &query, &query]);
        assert_eq!(
            ["columns_loaded=1", "columns_cached=1"].map(|part| plans.matches(part).count()),
            [1, 1],
            "{plans}"
        );
    }
}

#[test]
fn a_header_with_capitals_needs_no_quotes() {
    let shell = Shell::new();
    shell.write("a.csv", "ID,Gross,Net\n1,5,1\n2,7,3\n");
    shell.write("b.json", "{\"Id\": 2, \"Name\": \"two\"}\n");
    shell.write("twice.json", "{\"Id\": 1, \"ID\": 2}\n");
    for (sql, rows) in [
        ("SELECT sum(gross), max(\"Net\") FROM 'a.csv'", "12,3"),
        (
            "SELECT -gross AS gross FROM 'a*.csv' ORDER BY gross",
            "-7\n-5",
        ),
        (
            "SELECT name, a.gross FROM 'a.csv' a JOIN 'b.json' b USING (id)",
            "two,7",
        ),
    ] {
        let out = shell.csv(&["-c", sql]);
        assert_eq!(out.trim().split_once('\n').unwrap().1, rows, "{sql}");
    }
    let stored = [
        "-c",
        "CREATE TABLE t AS SELECT id FROM 'a.csv'",
        "SELECT sum(id) FROM t",
    ];
    assert_eq!(shell.csv(&stored).trim(), "sum(t.id)\n3");
    for sql in ["SELECT id FROM 'twice.json'", "SELECT tax, id FROM 'a.csv'"] {
        super::assert_has(&shell.failure(&["-c", sql]), "No field named");
    }
}

#[test]
fn arithmetic_names_the_cell_that_made_a_column_text() {
    let shell = Shell::new();
    shell.write("a.csv", "gross\n1\n#REF!\n");
    let error = shell.failure(&["-c", "SELECT gross * 1.2 FROM 'a*.csv'"]);
    super::assert_has(&error, "'gross' is text, as line 3");
    shell.write(
        "a.json",
        "{\"gross\": 1}\n{\"gross\": \"n/a\"}\n{\"gross\": 2}\n",
    );
    let error = shell.failure(&["-c", "SELECT gross * 1.2 FROM 'a.json'"]);
    super::assert_has(&error, "'gross' is text, as record 2 of ");
    super::assert_has(&error, "a.json has \"n/a\"");
}

#[test]
fn a_cast_names_the_record_that_spells_a_date_otherwise() {
    let shell = Shell::new();
    shell.write("a.json", "{\"day\": \"31/01/2024\", \"note\": \"late\"}\n");
    for kind in ["DATE", "TIMESTAMP"] {
        let sql = format!("SELECT note, CAST(day AS {kind}) FROM 'a.json'");
        let error = shell.failure(&["-c", &sql]);
        super::assert_has(&error, "'day' is text, as record 1 of ");
        super::assert_has(&error, "a.json has \"31/01/2024\". TRY_CAST");
    }
}
