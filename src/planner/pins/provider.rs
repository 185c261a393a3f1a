//! The provider that stands in for a pinned table in one scan.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};

use crate::cache::Pin;
use crate::column::{DeviceBatch, Layout};
use crate::pipeline::Plan;
use crate::plan::CudaScanExec;

#[derive(Debug)]
pub(crate) struct PinProvider {
    pub pin: Arc<Pin>,
    id: usize,
    was_scanned: AtomicBool,
}

impl PinProvider {
    /// The provider for scan number `id` of a query, or why the pin cannot give those `columns` of
    /// its table's `schema`.
    pub fn new(
        pin: &Arc<Pin>,
        id: usize,
        schema: &SchemaRef,
        columns: &[usize],
    ) -> Result<Self, String> {
        if pin.schema != *schema {
            return Err("the table's columns have changed".into());
        }
        let Some(lacking) = columns.iter().find(|index| pin.columns[**index].is_none()) else {
            return Ok(Self {
                pin: Arc::clone(pin),
                id,
                was_scanned: false.into(),
            });
        };
        let field = schema.field(*lacking);
        Err(match Layout::plain(field) {
            Some(_) => format!("it lacks the column {:?}", field.name()),
            None => format!(
                "the device does not hold the column {:?}, of type {}",
                field.name(),
                field.data_type()
            ),
        })
    }

    pub fn was_scanned(&self) -> bool {
        self.was_scanned.load(Ordering::Relaxed)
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
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        self.was_scanned.store(true, Ordering::Relaxed);
        let Pin {
            table,
            schema,
            gpu,
            columns,
            partitions,
            can_split,
            ..
        } = &*self.pin;
        let indices = projection
            .cloned()
            .unwrap_or_else(|| (0..columns.len()).collect());
        let batch = DeviceBatch::of_columns(
            indices
                .iter()
                .map(|index| Some(columns[*index].as_ref()?.stored.clone())),
            table.rows,
        );
        let schema = Arc::new(schema.project(&indices)?);
        Ok(Arc::new(CudaScanExec::new(
            self.id,
            table.name.clone(),
            gpu.clone(),
            schema,
            batch,
            (*partitions).max(1),
            *can_split,
        )))
    }
}
