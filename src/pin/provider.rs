//! The provider that stands in for a pinned table in one scan.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};

use super::Pin;
use crate::column::DeviceBatch;
use crate::exec::{CudaScanExec, Plan};

#[derive(Debug)]
pub(crate) struct PinProvider {
    pin: Arc<Pin>,
    id: usize,
}

impl PinProvider {
    /// The provider for scan number `id` of a query, if the pin has its table's `schema` and the
    /// `columns` that it reads.
    pub fn new(pin: &Arc<Pin>, id: usize, schema: &SchemaRef, columns: &[usize]) -> Option<Self> {
        let has_all = columns
            .iter()
            .all(|index| pin.columns.get(*index).is_some_and(Option::is_some));
        (has_all && pin.schema == *schema).then(|| Self {
            pin: Arc::clone(pin),
            id,
        })
    }
}

#[async_trait]
impl TableProvider for PinProvider {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.pin.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let Pin {
            table,
            schema,
            gpu,
            columns,
            ..
        } = &*self.pin;
        let indices = projection
            .cloned()
            .unwrap_or_else(|| (0..columns.len()).collect());
        let columns = indices.iter().map(|index| columns[*index].as_ref());
        let batch = DeviceBatch {
            columns: columns
                .clone()
                .map(|pinned| Some(Arc::clone(&pinned?.column)))
                .collect(),
            range: 0..table.rows,
            heaps: columns
                .flatten()
                .flat_map(|pinned| pinned.heaps.clone())
                .collect(),
        };
        let config = session.config();
        let partitions = table
            .rows
            .div_ceil(config.batch_size())
            .clamp(1, config.target_partitions().max(1));
        let schema = Arc::new(schema.project(&indices)?);
        Ok(Arc::new(CudaScanExec::new(
            self.id,
            table.name.clone(),
            gpu.clone(),
            (schema, batch),
            partitions,
        )))
    }
}
