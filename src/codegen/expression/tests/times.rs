use std::sync::Arc;

use chrono::NaiveDateTime;
use datafusion::arrow::array::{ArrayRef, Int64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::oracle::Table;
use super::{fill, list};

/// In UTC: changes of the clocks in the zones below, and turns of the calendar.
const MOMENTS: &str = "2024-03-10T07:00:00; 2024-11-03T06:00:00; 1883-11-18T17:00:00;
    1967-10-29T06:00:00; 2099-11-01T06:00:00; 2018-11-04T03:00:00; 2018-02-18T02:00:00;
    2011-12-30T10:00:00; 2023-04-01T15:00:00; 2023-09-30T15:30:00; 1970-01-01T00:00:00;
    2000-03-01T00:00:00; 1900-03-01T00:00:00; 2021-01-03T12:00:00; 2024-01-31T12:00:00";
const STAMPS: [(&str, TimeUnit, Option<&str>); 9] = [
    ("secs", TimeUnit::Second, None),
    ("millis", TimeUnit::Millisecond, None),
    ("nanos", TimeUnit::Nanosecond, None),
    ("utc", TimeUnit::Microsecond, Some("UTC")),
    ("fixed", TimeUnit::Microsecond, Some("+05:45")),
    ("york", TimeUnit::Nanosecond, Some("America/New_York")),
    ("paulo", TimeUnit::Second, Some("America/Sao_Paulo")),
    ("apia", TimeUnit::Millisecond, Some("Pacific/Apia")),
    ("howe", TimeUnit::Microsecond, Some("Australia/Lord_Howe")),
];

fn table() -> Table {
    let random = &mut StdRng::seed_from_u64(4);
    let mut seconds = Vec::new();
    for moment in list(MOMENTS) {
        let moment = moment
            .parse::<NaiveDateTime>()
            .unwrap()
            .and_utc()
            .timestamp();
        let steps = [
            0, -1, 1800, -1800, 3600, 40_000, -16_200, -84_600, -88_200, 2_678_400,
        ];
        seconds.extend(steps.map(|step| moment + step));
    }
    seconds.extend([9_223_372_036, -9_223_372_036, -9_223_000_000, 9_223_372_037]);
    seconds.extend((0..60).map(|_| random.random_range(-9_000_000_000..9_000_000_000i64)));
    seconds.extend((0..20).map(|_| random.random_range(-9_000_000_000_000..9_000_000_000_000i64)));
    let mut column = |per_second: i64, data_type: &DataType| {
        let times = seconds.iter().enumerate().map(|(i, second)| {
            let fraction = random.random_range(0..per_second) * (i as i64 % 2);
            second.saturating_mul(per_second).saturating_add(fraction)
        });
        cast(
            &Int64Array::from_iter_values(times.chain([i64::MIN, i64::MAX])),
            data_type,
        )
        .unwrap()
    };
    let mut columns: Vec<(String, ArrayRef)> = Vec::new();
    for (name, unit, zone) in STAMPS {
        let data_type = DataType::Timestamp(unit, zone.map(Arc::from));
        columns.push((name.into(), column(1000i64.pow(unit as u32), &data_type)));
    }
    columns.push(("d64".into(), column(1000, &DataType::Date64)));
    columns.push(("n".into(), column(1, &DataType::Int64)));
    columns.push((
        "t".into(),
        column(1000, &DataType::Time64(TimeUnit::Nanosecond)),
    ));
    let ends = [
        -96_465_293,
        -96_465_292,
        95_026_236,
        95_026_237,
        i32::MIN,
        i32::MAX,
    ];
    let days = seconds
        .iter()
        .map(|second| second / 86_400)
        .chain(ends.map(i64::from));
    let days = cast(&Int64Array::from_iter_values(days), &DataType::Date32).unwrap();
    columns.push(("d".into(), days));
    Table::new(2 * seconds.len() as u32, columns)
}

fn for_each_stamp(templates: &[String]) -> Vec<String> {
    fill(templates, "@", &STAMPS.map(|stamp| stamp.0))
}

#[test]
fn parts() {
    let of_time = list("hour; minute; second; millisecond; microsecond; nanosecond; epoch");
    let of_date = list("year; isoyear; quarter; month; week; day; doy; dow; isodow");
    let parts = fill(
        &["date_part('#', @)"],
        "#",
        &[of_date, of_time.clone()].concat(),
    );
    let mut all = fill(&parts, "@", &list("secs; nanos; fixed; york; apia; d; d64"));
    all.extend(fill(&["extract(# FROM t)"], "#", &of_time));
    table().check(&all);
}

#[test]
fn buckets() {
    let spans = list("microsecond; second; minute; hour; day; week; month; quarter; year");
    let mut all = for_each_stamp(&fill(&["date_trunc('#', @)"], "#", &spans));
    let strides = list("15 minutes; 7 days; 1500 microseconds; 1 nanosecond; 1 month; 5 months");
    let bins = list(
        "date_bin(INTERVAL '#', @); date_bin(INTERVAL '#', @, TIMESTAMP '2001-01-31 10:00:00.5')",
    );
    all.extend(fill(
        &fill(&bins, "#", &strides),
        "@",
        &["secs", "nanos", "howe"],
    ));
    table().check(&all);
}

#[test]
fn casts() {
    let targets = list(
        r#"Int64; Date32; Date64; Timestamp(s); Timestamp(ns); Timestamp(ms, "America/New_York");
           Timestamp(ns, "Pacific/Apia"); Timestamp(s, "+00:00")"#,
    );
    let casts = fill(
        &["arrow_cast(@, '#')", "arrow_try_cast(@, '#')"],
        "#",
        &targets,
    );
    let mut all = fill(&casts, "@", &list("secs; nanos; howe; d; d64; n"));
    let functions = list("to_timestamp; to_timestamp_seconds; to_timestamp_micros");
    all.extend(fill(&["#(n)", "#(york)", "#(millis)"], "#", &functions));
    all.extend(list(
        "from_unixtime(n); from_unixtime(n, 'Asia/Tokyo'); d::int; d64::int; york::time; t::bigint;
         arrow_cast(apia, 'Time32(s)'); secs::double; to_timestamp_millis(n / 3.0); d < nanos",
    ));
    table().check(&all);
}

#[test]
fn intervals_and_differences() {
    let intervals = list("1 day; 1 month; 90 minutes; 13 months -2 days 1500 microseconds");
    let sums = fill(&["@ + INTERVAL '#'", "@ - INTERVAL '#'"], "#", &intervals);
    let mut all = for_each_stamp(&sums);
    all.extend(fill(&sums, "@", &["d"]));
    all.extend(list(
        "INTERVAL '49 hours' + d; d - d_2; d64 - d64_2; nanos - nanos_2; york - york_2;
         secs + (secs - secs_2); arrow_cast(millis - millis_2, 'Duration(s)')",
    ));
    table().check(&all);
}

#[test]
fn conversions() {
    let mut all = for_each_stamp(&list(
        "to_unixtime(@); to_local_time(@); @ - @_2 > INTERVAL '90 minutes'",
    ));
    all.extend(list(
        "to_unixtime(d); d::varchar; TRY_CAST(d::varchar AS date); secs - secs_2 <= INTERVAL '1 day';
         INTERVAL '-1 month' < nanos - nanos_2",
    ));
    table().check(&all);
}

#[test]
fn formats() {
    let formats = list(
        "%F %T; %A, %e %B %Y; %a %b %-d %y %j; %I:%M %p %P %k; %S%.3f %S%.6f %f; %V %u %w %q 100%%é",
    );
    let calls = fill(&["to_char(@, '#')"], "#", &formats);
    table().check(&fill(
        &calls,
        "@",
        &list("secs; nanos; fixed; york; apia; d"),
    ));
    table()
        .by_stock()
        .check(&list("to_char(york, '%Z %:z'); to_char(nanos, '%s')"));
}
