//! What an operator gives the next one.

use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;

use super::{Dependencies, Rows};
use crate::codegen::InputLayout;
use crate::column::DeviceBatch;

/// Fused rows are written before more work if fewer than this share of them pass, as most lanes of a warp would idle.
const LEAST_SHARE: f64 = 1. / 8.;

/// Rows, and how they lie once they are on the device.
#[derive(Clone)]
pub(crate) struct Opened<R = Rows> {
    pub layout: InputLayout,
    pub rows: R,
    /// It is there if the layout is fused. The rows are then those that the first of the joins probes with.
    pub fusion: Option<Fusion>,
    pub dependencies: Dependencies,
}

/// The same, of rows that are all there.
pub(crate) type Resident = Opened<DeviceBatch>;

impl From<Resident> for Opened {
    fn from(all: Resident) -> Self {
        Self {
            layout: all.layout,
            rows: Rows::Resident(all.rows),
            fusion: all.fusion,
            dependencies: all.dependencies,
        }
    }
}

/// Joins that have left their probes to the next operator.
#[derive(Clone)]
pub(crate) struct Fusion {
    /// The part of the rows that pass, if there were enough to take a sample.
    pub share: Option<f64>,
    /// Makes their rows after all.
    pub write: Arc<dyn Fn() -> BoxFuture<'static, Result<Opened>> + Send + Sync>,
}

impl Opened {
    pub fn new(layout: InputLayout, rows: Rows) -> Self {
        Self {
            layout,
            rows,
            fusion: None,
            dependencies: Dependencies::default(),
        }
    }

    /// A copy, unless it streams.
    pub fn resident(&self) -> Option<Resident> {
        match &self.rows {
            Rows::Resident(all) => Some(Opened {
                layout: self.layout.clone(),
                rows: all.clone(),
                fusion: self.fusion.clone(),
                dependencies: self.dependencies.clone(),
            }),
            Rows::Streams(_) => None,
        }
    }

    /// The same rows, not fused.
    pub async fn written(self) -> Result<Self> {
        let Some(fusion) = self.fusion else {
            return Ok(self);
        };
        Ok(Self {
            dependencies: self.dependencies,
            ..(fusion.write)().await?
        })
    }

    /// The same rows, not fused if few of them pass.
    pub async fn written_if_sparse(self) -> Result<Self> {
        match self.fusion.as_ref().and_then(|fusion| fusion.share) {
            Some(share) if share < LEAST_SHARE => self.written().await,
            _ => Ok(self),
        }
    }
}
