//! Parquet on the device: every way to store a column, and the faults that other decoders have shipped.

use std::fs::File;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryArray, FixedSizeBinaryArray, RecordBatch};
use datafusion::parquet::basic::{Compression, Encoding, ZstdLevel};
use datafusion::parquet::data_type::{
    ByteArrayType, DataType, FixedLenByteArrayType, Int96, Int96Type,
};
use datafusion::parquet::file::metadata::ParquetMetaDataReader;
use datafusion::parquet::file::properties::{WriterProperties, WriterVersion};
use datafusion::parquet::file::writer::SerializedFileWriter;
use datafusion::parquet::schema::parser::parse_message_type;
use rand::prelude::*;
use tempfile::TempDir;

use crate::harness::parquet::{ENCODINGS, VERSIONS, codecs, encoded, write};
use crate::harness::{Result, Run, Session, trials};

trials![
    every_type_in_every_encoding,
    every_codec,
    the_device_inflates_any_bytes,
    zstd_as_datafusion_writes_it,
    the_host_inflates_a_lone_long_page,
    rle_booleans_and_late_strings,
    int96_timestamps,
    decimals_extend_their_sign,
    text_must_be_utf8,
];

/// Each type that the device holds and Parquet stores, with nulls and without. `id` is unique, and in no order.
async fn all_types(session: &Session, rows: usize) -> Result<Run> {
    let numbers = [
        "Int8",
        "UInt8",
        "Int16",
        "UInt16",
        "Int32",
        "UInt32",
        "Int64",
        "UInt64",
        "Float32",
        "Float64",
        "Decimal32(7, 2)",
        "Decimal64(15, 2)",
        "Decimal128(9, 2)",
        "Decimal128(18, 2)",
        "Decimal128(30, 2)",
        "Decimal256(60, 2)",
        "Duration(s)",
        "Timestamp(us)",
        "Date64",
        "Time64(ns)",
    ];
    let numbers = numbers.map(|name| {
        let shift = if name.starts_with(['U', 'T']) { 0 } else { 60 };
        format!("arrow_cast(nullif(id % 127, 5) - {shift}, '{name}') AS \"{name}\"")
    });
    let texts = [
        "Utf8",
        "LargeUtf8",
        "Utf8View",
        "Binary",
        "Dictionary(Int32, Utf8)",
    ]
    .map(|name| {
        format!(
            "arrow_cast(nullif(repeat('żó', id % 9) || (id % 50), '3'), '{name}') AS \"{name}\""
        )
    });
    let sql = format!(
        "SELECT id, id * -4611686018427387 AS wide, CAST(id % 3000 AS INT)::DATE AS day, nullif(id % 3, 2) = 1 AS flag, id % 2 = 0 AS even, \
         CASE WHEN value > 600 THEN id END AS late, CAST(id AS DECIMAL(38, 0)) * -1e19::DECIMAL(20, 0) AS huge, \
         arrow_cast(arrow_cast(md5(CAST(id % 40 AS VARCHAR)), 'Binary'), 'FixedSizeBinary(32)') AS fixed, {}, {} \
         FROM (SELECT value, value * 7919 % {rows} AS id FROM range({rows}))",
        numbers.join(", "),
        texts.join(", ")
    );
    session.set_partitions(1)?;
    let run = session.run_stock(&sql).await?;
    session.set_partitions(4)?;
    Ok(run)
}

const ALL_ROWS: &str = "SELECT * FROM t ORDER BY id LIMIT 5000";

async fn every_type_in_every_encoding() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let rows = all_types(&session, 1500).await?;
    let schema = rows.plan.schema();
    for (encoding, version) in ENCODINGS
        .into_iter()
        .flat_map(|encoding| VERSIONS.map(|version| (encoding, version)))
    {
        let path = folder
            .path()
            .join(format!("{encoding}-{}.parquet", version.as_num()));
        let properties = encoded(&schema, || encoding)?
            .set_writer_version(version)
            .set_compression(Compression::UNCOMPRESSED);
        // The second row group has several pages, and its dictionaries fill up.
        let properties = properties
            .set_max_row_group_row_count(Some(1100))
            .set_data_page_row_count_limit(500)
            .set_write_batch_size(100);
        write(
            &path,
            &schema,
            &rows.batches,
            properties.set_dictionary_page_size_limit(2000),
        )?;
        session.register_parquet("t", &path).await?;
        session.same(ALL_ROWS).await?.ensure_decoded()?;
    }
    Ok(())
}

async fn every_codec() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let rows = all_types(&session, 1500).await?;
    for (index, codec) in codecs().into_iter().enumerate() {
        for version in VERSIONS {
            let path = folder
                .path()
                .join(format!("{index}-{}.parquet", version.as_num()));
            write(
                &path,
                &rows.plan.schema(),
                &rows.batches,
                WriterProperties::builder()
                    .set_compression(codec)
                    .set_writer_version(version),
            )?;
            session.register_parquet("t", &path).await?;
            session.same(ALL_ROWS).await?.ensure_decoded()?;
        }
    }
    Ok(())
}

async fn the_device_inflates_any_bytes() -> Result {
    let (session, folder, mut random) = (
        Session::new("strict")?,
        TempDir::new()?,
        StdRng::seed_from_u64(1),
    );
    // Noise, runs, short periods and far copies, some longer than a tile or a window.
    let mut values = Vec::new();
    for _ in 0..60 {
        let mut value = Vec::<u8>::new();
        for _ in 0..random.random_range(0..12) {
            let bits = [3, 6, 9, 15][random.random_range(0..4)];
            let length = random.random_range(1..1 << bits);
            let distance = [1, 3, 8, value.len()][random.random_range(0..4)];
            match random.random_range(0..5) {
                0 => value.extend(vec![255; length]),
                1 | 2 if (1..=value.len()).contains(&distance) => {
                    (0..length).for_each(|_| value.push(value[value.len() - distance]))
                }
                _ => value.extend((0..length).map(|_| random.random::<u8>())),
            }
        }
        values.push(value);
    }
    let counts = FixedSizeBinaryArray::try_from_iter(
        (0..60_u64).map(|row| Vec::from_iter((0..500).flat_map(|step| (row * step).to_le_bytes()))),
    )?;
    let batch = RecordBatch::try_from_iter([
        (
            "v",
            Arc::new(BinaryArray::from_iter_values(values)) as ArrayRef,
        ),
        ("w", Arc::new(counts)),
    ])?;
    for (name, codec) in [
        ("snappy", Compression::SNAPPY),
        ("lz4", Compression::LZ4_RAW),
        ("zstd-1", Compression::ZSTD(ZstdLevel::try_new(1)?)),
        ("zstd-19", Compression::ZSTD(ZstdLevel::try_new(19)?)),
    ] {
        let path = folder.path().join(format!("{name}.parquet"));
        // The host would take Zstd's pages if they were as few as the others'.
        let group_rows = matches!(codec, Compression::ZSTD(_)).then_some(4);
        let properties = WriterProperties::builder()
            .set_compression(codec)
            .set_max_row_group_row_count(group_rows);
        write(
            &path,
            &batch.schema(),
            std::slice::from_ref(&batch),
            properties,
        )?;
        session.register_parquet("t", &path).await?;
        let run = session
            .same("SELECT v, w, count(*) FROM t GROUP BY v, w")
            .await?;
        run.ensure_inflated()?;
        let inflated: usize = batch
            .columns()
            .iter()
            .map(|column| column.get_buffer_memory_size())
            .sum();
        assert!(
            run.metric("bytes_to_device") < inflated * 3 / 4,
            "the pages crossed the link inflated in\n{run}"
        );
    }
    Ok(())
}

async fn zstd_as_datafusion_writes_it() -> Result {
    let (session, folder) = (Session::new("always")?, TempDir::new()?);
    let rows = "SELECT value % 9 AS k, value * 48271 % 1000003 AS v, nullif('row ' || (value * 7 % 5000), 'row 7') AS s FROM range(60000)";
    for version in ["1.0", "2.0"] {
        let path = folder.path().join(format!("{version}.parquet"));
        let options =
            format!("'format.max_row_group_size' 6000, 'format.writer_version' '{version}'");
        let copy = format!("COPY ({rows}) TO '{}' OPTIONS ({options})", path.display());
        session.run(&copy).await?;
        let footer = ParquetMetaDataReader::new().parse_and_finish(&File::open(&path)?)?;
        let codec = footer.row_group(0).column(0).compression();
        assert!(matches!(codec, Compression::ZSTD(_)), "{codec}");
        session.register_parquet("t", &path).await?;
        let sql = "SELECT k, sum(v), count(s), min(s), max(s) FROM t GROUP BY k";
        session.same(sql).await?.ensure_inflated()?;
    }
    Ok(())
}

async fn the_host_inflates_a_lone_long_page() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    // Nothing in `k` repeats, so the device only copies its page.
    let rows =
        "SELECT md5(CAST(value AS VARCHAR)) < '8' AS k, value % 1000 AS v FROM range(120000)";
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_dictionary_enabled(false)
        .set_data_page_row_count_limit(usize::MAX);
    let path = folder.path().join("t.parquet");
    session.write_parquet(rows, &path, properties).await?;
    session.register_parquet("t", &path).await?;
    let run = session.same("SELECT k, sum(v) FROM t GROUP BY k").await?;
    assert_eq!(run.metric("chunks_inflated_on_host"), 1, "{run}");
    run.ensure_decoded()
}

async fn rle_booleans_and_late_strings() -> Result {
    let (session, folder) = (Session::new("strict")?, TempDir::new()?);
    let cases = [
        (
            "VALUES (false), (NULL), (true)",
            Encoding::RLE,
            "count(column1)",
            "2",
        ),
        (
            "SELECT CASE value WHEN 500 THEN 'pear' WHEN 501 THEN 'peach' END AS s FROM range(502)",
            Encoding::DELTA_BYTE_ARRAY,
            "min(s), max(s), sum(length(s))",
            "peach pear 9",
        ),
        (
            "SELECT value AS n, repeat('x', value + 1) AS s FROM range(6)",
            Encoding::DELTA_LENGTH_BYTE_ARRAY,
            "max(s) FILTER (WHERE n < 2)",
            "xx",
        ),
    ];
    for (index, (rows, encoding, calls, answer)) in cases.into_iter().enumerate() {
        let (path, schema) = (
            folder.path().join(format!("{index}.parquet")),
            session.run_stock(rows).await?.plan.schema(),
        );
        session
            .write_parquet(
                rows,
                &path,
                encoded(&schema, || encoding)?.set_writer_version(WriterVersion::PARQUET_2_0),
            )
            .await?;
        session.register_parquet("t", &path).await?;
        // The second call keeps the footer's statistics from answering.
        let run = session
            .same(&format!("SELECT {calls}, sum(1) > 0 FROM t"))
            .await?;
        run.ensure_decoded()?;
        assert_eq!(run.rows(), [format!("{answer} true")]);
    }
    Ok(())
}

/// Registers `t`, whose one `column` is declared in Parquet's own terms. Its second row is null.
async fn stored<T: DataType>(session: &Session, column: &str, values: &[T::T]) -> Result<TempDir> {
    let (folder, schema) = (
        TempDir::new()?,
        parse_message_type(&format!("message t {{ optional {column}; }}"))?,
    );
    let path = folder.path().join("t.parquet");
    let mut file = SerializedFileWriter::new(File::create(&path)?, schema.into(), Arc::default())?;
    let mut group = file.next_row_group()?;
    let (mut chunk, levels) = (
        group.next_column()?.ok_or("no column")?,
        Vec::from_iter((0..=values.len()).map(|row| i16::from(row != 1))),
    );
    chunk
        .typed::<T>()
        .write_batch(values, Some(&levels), None)?;
    chunk.close()?;
    group.close()?;
    file.close()?;
    session.register_parquet("t", &path).await?;
    Ok(folder)
}

async fn int96_timestamps() -> Result {
    // Noon and a little of 1931-01-01, and of 2900-01-01, which nanoseconds do not hold.
    let noon = 43_200_123_456_789_u64;
    let values =
        [2_426_343, 2_780_264].map(|day| Int96::from(vec![noon as u32, (noon >> 32) as u32, day]));
    for unit in [None, Some("s"), Some("ms"), Some("us")] {
        let session = Session::new("strict")?;
        unit.iter()
            .try_for_each(|unit| session.set("datafusion.execution.parquet.coerce_int96", unit))?;
        let _folder = stored::<Int96Type>(&session, "int96 ts", &values).await?;
        let run = session
            .same("SELECT ts, count(*) FROM t GROUP BY ts")
            .await?;
        run.ensure_decoded()?;
        let rows = run.rows().concat();
        assert!(
            rows.contains("1931-01-01T12:00:00") && rows.contains("2900-01-01") == unit.is_some(),
            "{rows}"
        );
    }
    Ok(())
}

async fn decimals_extend_their_sign() -> Result {
    let (session, sql) = (
        Session::new("strict")?,
        "SELECT d, count(*) FROM t WHERE d < 0 GROUP BY d",
    );
    let values = [-725_i32, 300].map(|value| value.to_be_bytes()[1..].to_vec());
    let _folder = stored::<FixedLenByteArrayType>(
        &session,
        "fixed_len_byte_array(3) d (DECIMAL(6, 2))",
        &values.clone().map(Into::into),
    )
    .await?;
    let fixed = session.same(sql).await?;
    let _folder = stored::<ByteArrayType>(
        &session,
        "binary d (DECIMAL(30, 2))",
        &values.map(Into::into),
    )
    .await?;
    for run in [fixed, session.same(sql).await?] {
        run.ensure_decoded()?;
        assert_eq!(run.rows(), ["-7.25 1"]);
    }
    Ok(())
}

async fn text_must_be_utf8() -> Result {
    let (session, sql) = (
        Session::new("strict")?,
        "SELECT s, count(*) FROM t GROUP BY s",
    );
    session.set("datafusion.execution.collect_statistics", false)?;
    let good = [
        "\u{7f}\u{80}\u{7ff}\u{800}",
        "a long start of \u{d7ff}\u{e000}\u{10000}\u{10ffff}",
    ];
    let _folder =
        stored::<ByteArrayType>(&session, "binary s (UTF8)", &good.map(Into::into)).await?;
    session.same(sql).await?.ensure_decoded()?;
    let bad: [&[u8]; 7] = [
        b"\x80",
        b"\xc1\xbf",
        b"a long start \xe0\x9f\xbf",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xe2\x82",
        b"\xc3a",
    ];
    for bytes in bad {
        let _folder = stored::<ByteArrayType>(
            &session,
            "binary s (UTF8)",
            &["fine".into(), bytes.to_vec().into()],
        )
        .await?;
        assert_eq!(
            session.error(sql).await?,
            session
                .run_stock(sql)
                .await
                .err()
                .ok_or("stock takes it")?
                .to_string()
        );
    }
    Ok(())
}
