//! Generates TPC-DS tables as Parquet files, on all cores, and reads its queries from a folder.

use std::fs::File;
use std::path::Path;
use std::thread;

use datafusion::arrow::array::RecordBatchReader;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::SessionContext;
use tpcdsgen::config::{SessionBuilder, Table};
use tpcdsgen_arrow::*;

use crate::workload::Case;

/// The files `qN.sql` of `folder`, in the order of their numbers.
pub fn queries(folder: &Path) -> Result<Vec<Case>> {
    let files = (1..=99).map(|number| (number, folder.join(format!("q{number}.sql"))));
    let cases = files
        .filter(|(_, file)| file.exists())
        .map(|(number, file)| {
            Ok(Case {
                name: format!("tpcds_q{number}"),
                sql: std::fs::read_to_string(file)?,
            })
        });
    let cases = cases.collect::<Result<Vec<_>>>()?;
    match cases.is_empty() {
        true => Err(exec_datafusion_err!(
            "{} holds no file q1.sql to q99.sql",
            folder.display()
        )),
        false => Ok(cases),
    }
}

fn write(rows: impl RecordBatchReader, folder: &Path, part: i32) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    std::fs::create_dir_all(folder)?;
    let file = File::create(folder.join(format!("{part}.parquet")))?;
    let mut writer = ArrowWriter::try_new(file, rows.schema(), Some(properties.build()))?;
    for batch in rows {
        writer.write(&batch?)?;
    }
    Ok(writer.close().map(drop)?)
}

/// Writes one of so many `parts` of each table. A small table is all in the first.
fn write_part(folder: &Path, scale_factor: f64, part: i32, parts: i32) -> Result<()> {
    let session = SessionBuilder::new().with_scale_factor(scale_factor);
    let session = session
        .with_chunk_number(part)
        .with_total_chunks(parts)
        .build();
    let session = session.map_err(|error| exec_datafusion_err!("{error}"))?;
    macro_rules! tables {
        ($($name:literal $table:ident $rows:ident),*) => {$(
            let range = session.get_source_row_range(Table::$table);
            if !range.is_empty() {
                let rows = $rows::new(session.clone()).with_source_row_range(*range.start(), *range.end());
                write(rows, &folder.join($name), part)?;
            }
        )*};
    }
    tables!(
        "call_center" CallCenter CallCenterArrow, "catalog_page" CatalogPage CatalogPageArrow,
        "catalog_returns" CatalogReturns CatalogReturnsArrow, "catalog_sales" CatalogSales CatalogSalesArrow,
        "customer" Customer CustomerArrow, "customer_address" CustomerAddress CustomerAddressArrow,
        "customer_demographics" CustomerDemographics CustomerDemographicsArrow,
        "date_dim" DateDim DateDimArrow, "income_band" IncomeBand IncomeBandArrow,
        "household_demographics" HouseholdDemographics HouseholdDemographicsArrow,
        "inventory" Inventory InventoryArrow, "item" Item ItemArrow, "promotion" Promotion PromotionArrow,
        "reason" Reason ReasonArrow, "ship_mode" ShipMode ShipModeArrow, "store" Store StoreArrow,
        "store_returns" StoreReturns StoreReturnsArrow, "store_sales" StoreSales StoreSalesArrow,
        "time_dim" TimeDim TimeDimArrow, "warehouse" Warehouse WarehouseArrow, "web_page" WebPage WebPageArrow,
        "web_returns" WebReturns WebReturnsArrow, "web_sales" WebSales WebSalesArrow, "web_site" WebSite WebSiteArrow
    );
    Ok(())
}

/// Makes all the tables in `folder`, unless it has some, and registers them.
pub async fn register(ctx: &SessionContext, folder: &Path, scale_factor: f64) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    let parts = ctx.state().config().target_partitions() as i32;
    if folder.read_dir()?.next().is_none() {
        thread::scope(|scope| {
            let threads = (1..=parts)
                .map(|part| scope.spawn(move || write_part(folder, scale_factor, part, parts)));
            Vec::from_iter(threads)
                .into_iter()
                .try_for_each(|thread| thread.join().expect("tpcdsgen panicked"))
        })?;
    }
    for table in folder.read_dir()? {
        let (table, options) = (table?, Default::default());
        ctx.register_parquet(
            &*table.file_name().to_string_lossy(),
            table.path().to_string_lossy(),
            options,
        )
        .await?;
    }
    Ok(())
}
