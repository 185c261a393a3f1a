//! The scan of a `deltalake` table, as a plain scan of its files.
//!
//! That crate puts a node of its own above DataFusion's scan, which drops deleted rows, renames columns and adds
//! those of the partitions. Its types are not known here, so it is asked through DataFusion's traits what it does.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, ScalarValue, Statistics, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{conjunction_opt, split_conjunction};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::{CardinalityEffect, replace_children_if_necessary};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{common, displayable};
use futures::FutureExt;

use super::parts;
use crate::codegen::{Expr, Lowered, Unsupported};
use crate::pipeline::Plan;

const NAME: &str = "DeltaScanExec";

/// The scan of Parquet below `node`, if that is the node of `deltalake` and has only exchanges between.
pub(in crate::source) fn files_below(node: &Plan) -> Option<&Plan> {
    let mut below = (node.name() == NAME).then(|| node.children().pop())??;
    while below.is::<RepartitionExec>() || below.is::<CooperativeExec>() {
        below = below.children()[0];
    }
    parts(&**below.downcast_ref::<DataSourceExec>()?.data_source()).map(|_| below)
}

/// For each column of `node`, the one of `scan` that it copies, as its statistics show.
fn sources(node: &Plan, scan: &Plan) -> Result<Vec<Option<usize>>> {
    const MARK: usize = usize::MAX;
    let mut marked = Statistics::new_unknown(&scan.schema());
    for (index, column) in marked.column_statistics.iter_mut().enumerate() {
        column.distinct_count = Precision::Exact(MARK - index);
    }
    let given = node.statistics_from_inputs(&[Arc::new(marked)], &StatisticsArgs::new())?;
    let sources = given
        .column_statistics
        .iter()
        .map(|column| Some(MARK - column.distinct_count.get_value()?));
    Ok(sources
        .map(|source| source.filter(|source| *source < scan.schema().fields().len()))
        .collect())
}

/// What `node` makes of one row of each of the `files` of `scan`.
fn row_of_each(node: &Plan, scan: &Plan, files: &[&PartitionedFile]) -> Result<RecordBatch> {
    let schema = scan.schema();
    let any_values = schema.fields()[..schema.fields().len() - 1]
        .iter()
        .map(|field| {
            let value = if field.is_nullable() {
                ScalarValue::try_new_null
            } else {
                ScalarValue::new_default
            };
            value(field.data_type())?.to_array_of_size(files.len())
        });
    let ids = ScalarValue::iter_to_array(files.iter().map(|file| file.partition_values[0].clone()));
    let rows = RecordBatch::try_new(
        Arc::clone(&schema),
        any_values.chain([ids]).collect::<Result<_>>()?,
    )?;
    let rows = MemorySourceConfig::try_new_exec(&[vec![rows]], schema, None)?;
    let rows =
        replace_children_if_necessary(Arc::clone(node), vec![rows])?.execute(0, Arc::default())?;
    let batches = tokio::task::coop::unconstrained(common::collect(rows)).now_or_never();
    match batches
        .transpose()?
        .map(|batches| concat_batches(&node.schema(), &batches))
        .transpose()?
    {
        Some(rows) if rows.num_rows() == files.len() => Ok(rows),
        _ => exec_err!("its partitions' values are not known"),
    }
}

/// The predicate of `source`, without the dynamic filter on the column at `id`, which only the node can update.
fn predicate(source: &ParquetSource, id: usize) -> Lowered<Option<Expr>> {
    let (all, mut terms) = (source.filter(), Vec::new());
    for term in all.iter().flat_map(split_conjunction) {
        let columns =
            BTreeSet::from_iter(collect_columns(term).iter().map(|column| column.index()));
        match columns.contains(&id) {
            true if term.exists(|part| Ok(part.is::<DynamicFilterPhysicalExpr>()))? => {}
            true => return Err(Unsupported("it filters by the name of a file".into())),
            false if terms.contains(term) => {}
            false => terms.push(Arc::clone(term)),
        }
    }
    Ok(conjunction_opt(terms))
}

/// A scan that gives the rows of `node`, which lies above `scan`.
pub(super) fn plain_scan(
    node: &Plan,
    scan: &Plan,
    (config, source): (&FileScanConfig, &ParquetSource),
) -> Lowered<Arc<dyn DataSource>> {
    let refuse = |cause: &str| Err(Unsupported(format!("{cause}, so deltalake reads it")));
    let (output, stored) = (node.schema(), config.file_schema());
    let id = stored.fields().len();
    if !matches!(node.cardinality_effect(), CardinalityEffect::Equal) {
        return refuse("it has deletion vectors");
    } else if displayable(node.as_ref()).one_line().to_string().trim() != NAME
        || scan.schema().fields() != source.table_schema().table_schema().fields()
        || scan.schema().fields().len() != id + 1
    {
        return refuse("it names its rows' files or places");
    }
    let (mut added, mut columns) = (Vec::new(), Vec::new());
    for (index, (field, source)) in output.fields().iter().zip(sources(node, scan)?).enumerate() {
        columns.push(match source {
            Some(source)
                if source < id && stored.field(source).data_type() == field.data_type() =>
            {
                source
            }
            None if stored.index_of(field.name()).is_err() => {
                added.push(index);
                id + added.len()
            }
            _ => return refuse(&format!("its column {} is converted", field.name())),
        });
    }
    let files = Vec::from_iter(config.file_groups.iter().flat_map(FileGroup::iter));
    let values = (!added.is_empty())
        .then(|| row_of_each(node, scan, &files))
        .transpose()?;
    let mut places = 0..;
    let with_values = |file: &PartitionedFile, row: usize| {
        let mut file = file.clone();
        for column in values
            .iter()
            .flat_map(|rows| added.iter().map(|index| rows.column(*index)))
        {
            file.partition_values
                .push(ScalarValue::try_from_array(column, row)?);
        }
        // The log has the time of the commit, and not the file's.
        file.object_meta.last_modified = Default::default();
        Ok(file)
    };
    let groups = config.file_groups.iter().map(|group| {
        let files = group
            .iter()
            .zip(&mut places)
            .map(|(file, row)| with_values(file, row));
        files.collect::<Result<_>>().map(FileGroup::new)
    });
    let groups = groups.collect::<Result<_>>()?;

    let partitions = config.table_partition_cols().iter().cloned();
    let partitions = partitions.chain(
        added
            .iter()
            .map(|index| Arc::clone(&output.fields()[*index])),
    );
    let schema = TableSchema::builder(Arc::clone(stored))
        .with_table_partition_cols(Vec::from_iter(partitions));
    let mut plain = ParquetSource::new(schema.build())
        .with_table_parquet_options(source.table_parquet_options().clone());
    if let Some(factory) = source.parquet_file_reader_factory() {
        plain = plain.with_parquet_file_reader_factory(Arc::clone(factory));
    }
    if let Some(predicate) = predicate(source, id)? {
        plain = plain.with_predicate(predicate);
    }
    let mut statistics = config.statistics();
    statistics
        .column_statistics
        .resize(id + 1 + added.len(), Default::default());
    let plain = FileScanConfigBuilder::new(config.object_store_url.clone(), Arc::new(plain))
        .with_file_groups(groups)
        .with_statistics(statistics)
        .with_expr_adapter(config.expr_adapter_factory.clone())
        .with_projection_indices(Some(columns))?;
    Ok(Arc::new(plain.build()))
}
