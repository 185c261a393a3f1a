//! A table of the copies of some tensors.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableType};

use crate::column::{DeviceBatch, StoredColumn, Tensor};
use crate::device::{Pinned, Stream};
use crate::pipeline::{Gpu, Plan, Query, SLACK};
use crate::plan::{CudaScanExec, ready};
use crate::session::pin::pins_of;

struct Tensors {
    gpu: Gpu,
    schema: SchemaRef,
    columns: Vec<StoredColumn>,
    rows: usize,
    _share: Pinned,
}

/// # Safety
/// Each tensor's elements must be readable until this returns.
pub(in crate::session) async unsafe fn from_device(
    state: &SessionState,
    tensors: Vec<(String, Tensor)>,
) -> Result<Arc<dyn TableProvider>> {
    let gpu = pins_of(state)?.gpu(state);
    let fields = tensors.iter().map(|(name, tensor)| tensor.field(name));
    let schema = Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?));
    let Some((first, rows)) = tensors
        .first()
        .map(|(name, tensor)| (name, tensor.shape[0]))
    else {
        return plan_err!("a table needs at least one tensor");
    };
    for (name, Tensor { device, shape, .. }) in &tensors {
        if *device != gpu.ordinal {
            return plan_err!(
                "the tensor {name:?} is on GPU {device}, and cuda.device is {}",
                gpu.ordinal
            );
        } else if shape[0] != rows {
            return plan_err!(
                "the tensor {name:?} has {} rows, and {first:?} has {rows}",
                shape[0]
            );
        }
    }
    let (device, query) = (
        ready(&gpu).await?,
        Query::new(
            gpu.clone(),
            state.task_ctx(),
            Default::default(),
            Arc::clone(&schema),
        ),
    );
    let bytes = tensors.iter().fold(SLACK, |sum, tensor| {
        sum.saturating_add(tensor.1.copying_bytes())
    });
    let fields = schema.fields().clone();
    let work = move |stream: &Stream| {
        // Any stream may still be writing them.
        device.synchronize()?;
        // SAFETY: the caller vouches for the tensors.
        let copies = tensors
            .iter()
            .zip(&fields)
            .map(|(tensor, field)| unsafe { tensor.1.copy(stream, field) });
        let columns = copies.collect::<Result<Vec<_>>>()?;
        stream.account().keep_for_pin()?;
        Ok(columns)
    };
    let columns = query.measuring_worker().await?.run(bytes, work).await?;
    Ok(Arc::new(Tensors {
        _share: gpu
            .account(device)
            .pin_kept(columns.iter().map(StoredColumn::bytes).sum()),
        gpu,
        schema,
        columns,
        rows,
    }))
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensors of {} rows", self.rows)
    }
}

#[async_trait]
impl TableProvider for Tensors {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let indices = projection
            .cloned()
            .unwrap_or_else(|| (0..self.columns.len()).collect());
        let columns = indices
            .iter()
            .map(|index| Some(self.columns[*index].clone()));
        let (batch, schema) = (
            DeviceBatch::of_columns(columns, self.rows),
            Arc::new(self.schema.project(&indices)?),
        );
        // No pin's scan has that number.
        Ok(Arc::new(CudaScanExec::new(
            usize::MAX,
            "tensors".into(),
            self.gpu.clone(),
            schema,
            batch,
            1,
            false,
        )))
    }
}
