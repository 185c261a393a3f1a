//! CSV on the device, against DataFusion's reader. `CSV_SEEDS` sets how many random files there are.

use std::fs;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use crate::harness::parquet::settle;
use crate::harness::{Result, Run, Session, ensure, trials};

trials![
    ordinary_files_are_parsed_on_the_device,
    damaged_files_give_the_readers_rows_or_error,
    the_reader_goes_on_where_the_device_stops,
    a_count_reads_no_column,
];

const TYPES: [&str; 14] = [
    "TEXT",
    "TEXT",
    "BOOLEAN",
    "TINYINT",
    "INT UNSIGNED",
    "BIGINT",
    "REAL",
    "DOUBLE",
    "DOUBLE",
    "DECIMAL(6, 2)",
    "DECIMAL(30, 10)",
    "DATE",
    "TIMESTAMP",
    "TIMESTAMP(3)",
];
/// What damage writes.
const ODD: [&[u8]; 24] = [
    b"\"",
    b"\"\"",
    b",",
    b"\n",
    b"\r",
    b"\r\n\n",
    b" ",
    b"\t",
    b"-",
    b"+",
    b".",
    b"e",
    b"E-9",
    b"0",
    b"9",
    b"99999999999",
    b"NaN",
    b"inf",
    b"\xff",
    b"\xc3",
    b"\0",
    b"\xef\xbb\xbf",
    b"Z",
    b"",
];
const ALL: &str = "SELECT * FROM t ORDER BY id";

fn pick<T: Copy>(random: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}

/// A value in a form that the device reads.
fn cell(random: &mut StdRng, data_type: &str) -> String {
    let date = |random: &mut StdRng| {
        let [year, month, day] = [1900..2100, 1..13, 1..29].map(|range| random.random_range(range));
        format!("{year}-{month:02}-{day:02}")
    };
    let size = random.random_range(1.0..10.0)
        * 10_f64.powi(random.random_range(-9..20))
        * pick(random, &[1., -1.]);
    match data_type {
        _ if random.random_bool(0.1) => String::new(),
        "TEXT" => {
            let parts = [
                "a",
                "é",
                "😀",
                "\"",
                ",",
                ";",
                " b",
                "\n",
                "\r\n",
                "a long run of letters",
            ];
            String::from_iter((0..random.random_range(1..6)).map(|_| pick(random, &parts)))
        }
        "BOOLEAN" => pick(random, &["true", "FALSE", "True"]).into(),
        "TINYINT" => random.random::<i8>().to_string(),
        "INT UNSIGNED" => format!(
            "{:04}",
            random.random::<u32>() >> random.random_range(0..32)
        ),
        "BIGINT" => (random.random::<i64>() >> pick(random, &[0, 0, 30, 60])).to_string(),
        "REAL" | "DOUBLE" => match random.random_range(0..7) {
            0 => format!("{size:?}"),
            1 => format!("{size:.18E}"),
            2 => format!("{:?}", size as f32),
            3 => format!("{:.2}", size % 1e6),
            // These lie halfway between two floats, or just beside that.
            4 => ((1_u64 << pick(random, &[24, 53, 54, 60])) + random.random_range(0..300))
                .to_string(),
            5 => format!(
                "{}.{}",
                (1_u64 << pick(random, &[23, 52])) + random.random_range(0..9),
                pick(random, &["5", "499", "501"])
            ),
            _ => pick(random, &["0", "-0.0", "1e+22", "1e23", "0e0"]).into(),
        },
        "DECIMAL(6, 2)" => format!("{:.*}", random.random_range(0..3), size % 9999.),
        "DECIMAL(30, 10)" => format!("{:.*}", random.random_range(0..11), size % 1e8),
        "DATE" => date(random),
        _ => {
            let times = [
                "",
                " 23:59:59",
                "T00:10:00.25",
                "T12:00:00.125Z",
                " 01:02:03-09:30",
            ];
            date(random) + pick(random, &times)
        }
    }
}

struct File {
    bytes: Vec<u8>,
    declaration: String,
    has_newlines: bool,
}

impl File {
    fn random(random: &mut StdRng) -> Self {
        let types = Vec::from_iter((0..random.random_range(1..7)).map(|_| pick(random, &TYPES)));
        let (delimiter, end) = (
            pick(random, &[",", ",", ";", "\t"]),
            pick(random, &["\n", "\n", "\r\n", "\n\n"]),
        );
        let [has_header, has_newlines, quotes_all, has_mark] =
            [0.7, 0.4, 0.2, 0.1].map(|share| random.random_bool(share));
        let names = Vec::from_iter((0..types.len()).map(|index| format!("c{index}")));
        let mut lines =
            Vec::from_iter(has_header.then(|| format!("id{delimiter}{}", names.join(delimiter))));
        for id in 0..pick(random, &[1, 3, 60, 900]) {
            let cells = types.iter().map(|data_type| {
                let mut cell = cell(random, data_type);
                if !has_newlines {
                    cell = cell.replace('\n', "n");
                }
                match quotes_all || cell.contains(['"', '\n', '\r']) || cell.contains(delimiter) {
                    true => format!("\"{}\"", cell.replace('"', "\"\"")),
                    false => cell,
                }
            });
            lines.push(format!(
                "{id}{delimiter}{}",
                Vec::from_iter(cells).join(delimiter)
            ));
        }
        let columns = names
            .iter()
            .zip(&types)
            .map(|(name, data_type)| format!(", {name} {data_type}"));
        let mark = if has_mark { "\u{feff}" } else { "" };
        Self {
            bytes: format!("{mark}{}{}", lines.join(end), pick(random, &[end, ""])).into(),
            declaration: format!(
                "(id BIGINT{}) STORED AS CSV OPTIONS ('format.has_header' '{has_header}', \
                 'format.delimiter' '{delimiter}', 'format.newlines_in_values' '{has_newlines}')",
                String::from_iter(columns)
            ),
            has_newlines,
        }
    }
}

/// A session whose table `t` has these `bytes`, which it cuts into ranges.
async fn session_of(bytes: &[u8], declaration: &str) -> Result<(Session, TempDir)> {
    let (session, folder) = (Session::new("always")?, TempDir::new()?);
    let path = folder.path().join("t.csv");
    fs::write(&path, bytes)?;
    settle().await;
    session.set_partitions(3)?;
    session.set("cuda.cache_limit", 0)?;
    session.set("datafusion.optimizer.repartition_file_min_size", 1)?;
    let create = format!(
        "CREATE EXTERNAL TABLE t {declaration} LOCATION '{}'",
        path.display()
    );
    session.run(&create).await?;
    Ok((session, folder))
}

fn seeds() -> Result<std::ops::Range<u64>> {
    Ok(0..std::env::var("CSV_SEEDS").map_or(Ok(40), |count| count.parse())?)
}

/// The run of `sql`, whose values are stock's to the last digit, unless both fail.
async fn exactly(session: &Session, sql: &str) -> Result<Option<Run>> {
    match (session.run(sql).await, session.run_stock(sql).await) {
        (Ok(run), Ok(stock)) => {
            let (own, stock) = (run.sorted_rows(), stock.sorted_rows());
            let other = own.iter().zip(&stock).find(|(own, stock)| own != stock);
            ensure!(
                own == stock,
                "{} rows for {}, and {other:?}",
                own.len(),
                stock.len()
            );
            Ok(Some(run))
        }
        (Err(_), Err(_)) => Ok(None),
        (own, stock) => Err(format!("{:?}, and stock {:?}", own.err(), stock.err()).into()),
    }
}

async fn ordinary_files_are_parsed_on_the_device() -> Result {
    for seed in seeds()? {
        let file = File::random(&mut StdRng::seed_from_u64(seed));
        let (session, _folder) = session_of(&file.bytes, &file.declaration).await?;
        // This cuts a segment into pieces.
        if seed % 2 == 0 {
            session.set("cuda.memory_limit", "8M")?;
        }
        let run = exactly(&session, ALL)
            .await
            .map_err(|error| format!("seed {seed}: {error}"))?;
        let run = run.ok_or(format!("seed {seed} fails"))?;
        let (on_device, on_host) = (
            run.metric("segments_parsed"),
            run.metric("segments_on_host"),
        );
        // A range may have only blank lines.
        let most = usize::from(!file.has_newlines && file.bytes.len() < 200);
        ensure!(
            on_device > 0 && on_host <= most,
            "seed {seed}: {}\n{run}",
            file.declaration
        );
    }
    Ok(())
}

async fn damaged_files_give_the_readers_rows_or_error() -> Result {
    let mut counts = [0; 3];
    for seed in seeds()?.flat_map(|seed| 4 * seed..4 * seed + 4) {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut file = File::random(random);
        for _ in 0..random.random_range(1..3) {
            let at = random.random_range(0..file.bytes.len());
            let end = at + random.random_range(0..2);
            file.bytes
                .splice(at..end, pick(random, &ODD).iter().copied());
        }
        let (session, _folder) = session_of(&file.bytes, &file.declaration).await?;
        let sql = pick(random, &[ALL, ALL, "SELECT c0 FROM t ORDER BY c0"]);
        let run = exactly(&session, sql)
            .await
            .map_err(|error| format!("seed {seed}: {error}"))?;
        counts[run.map_or(2, |run| run.metric("segments_on_host").min(1))] += 1;
    }
    ensure!(
        !counts.contains(&0),
        "on the device, on the host and failed: {counts:?}"
    );
    Ok(())
}

async fn the_reader_goes_on_where_the_device_stops() -> Result {
    let rows = String::from_iter((0..9000).map(|id| format!("{id},{id}.5,\"a\nb\"\n")));
    let long = format!("9000,1,{}\n", "x".repeat(1 << 20));
    let declaration = "(id INT, x DOUBLE, s TEXT) STORED AS CSV \
        OPTIONS ('format.has_header' 'false', 'format.newlines_in_values' 'true')";
    for (odd, limit) in [
        ("9000,+1,a\n", "8M"),
        ("9000,1,5\" disk\n", "8M"),
        (&long, "none"),
    ] {
        let (session, _folder) =
            session_of(format!("{rows}{odd}{rows}").as_bytes(), declaration).await?;
        session.set("cuda.memory_limit", limit)?;
        let run = session
            .same("SELECT count(*), sum(id), sum(x), sum(length(s)) FROM t")
            .await?;
        assert_eq!(
            ["segments_parsed", "segments_on_host"].map(|name| run.metric(name)),
            [0, 1],
            "{run}"
        );
    }
    Ok(())
}

async fn a_count_reads_no_column() -> Result {
    let rows = String::from_iter((0..5000).map(|id| format!("{id},\"a,b\"\n\n")));
    let (session, _folder) = session_of(rows.as_bytes(), "(id INT, s TEXT) STORED AS CSV").await?;
    for limit in ["0", "50%", "50%"] {
        session.set("cuda.cache_limit", limit)?;
        let run = session.same("SELECT count(*) FROM t").await?;
        assert_eq!(
            (run.rows(), run.metric("segments_parsed")),
            (vec!["4999".into()], 3),
            "{run}"
        );
    }
    Ok(())
}
