//! Whether a node can run without waiting for the card or the compiler, and the work that gets it there.
//!
//! Kernels are generated for the layouts of their input, and those of a scan are known only once it is loaded. So
//! a *rehearsal* loads the scans, which fills the cache, and has the kernels for what it found compiled.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use datafusion::common::{Result, exec_err};
use datafusion::execution::TaskContext;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;

use super::{DeviceNode, Scope, device_input};
use crate::codegen::Supply;
use crate::column::upload_sources;
use crate::device::{Device, Urgency};
use crate::pipeline::{Gpu, Opened, Pipeline, Plan, blocking};

/// What a query is expected to wait for a card to start, and for its kernels beyond their own estimate.
const STARTING_SECONDS: f64 = 0.6;
const COMPILING_SECONDS: f64 = 1.5;
const MOST_REHEARSALS: usize = 256;
const COMPILER_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_COMPILE: Duration = Duration::from_secs(120);

/// The kernels that each plan came to need, by those that it expected. A rehearsal that is under way has none.
static REHEARSED: LazyLock<Mutex<HashMap<u64, Option<Programs>>>> = LazyLock::new(Mutex::default);

type Programs = Arc<[String]>;

/// Holds a scan's rows from their loading until their node is opened.
pub(crate) type Slot = Mutex<Option<Opened>>;

/// A node whose scans have been loaded.
#[derive(Default)]
pub(crate) struct Loaded {
    pub supply: Option<Supply>,
    pub programs: Vec<String>,
    pub slots: Vec<Arc<Slot>>,
}

/// A node's work, and that of the nodes that feed it on the device.
#[derive(Clone)]
pub(super) struct Subtree {
    pub pipeline: Pipeline,
    pub inputs: Vec<Plan>,
    pub scope: Scope,
}

/// Has `programs` compiled. Work in the background waits for them here, where it can be dropped, as exit
/// would wait for a turn.
pub(super) async fn compiled(device: Device, programs: &[String], urgency: Urgency) -> Result<()> {
    let start = Instant::now();
    while !Gpu::preload(device, programs, urgency) && urgency == Urgency::Later {
        if start.elapsed() > LONGEST_COMPILE {
            return exec_err!("a kernel was not compiled");
        }
        blocking(|| {
            std::thread::sleep(COMPILER_PAUSE);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Ends a rehearsal, however it went.
struct Rehearsal(u64, Option<Programs>);

impl Drop for Rehearsal {
    fn drop(&mut self) {
        let mut rehearsed = REHEARSED.lock();
        if rehearsed.len() >= MOST_REHEARSALS {
            rehearsed.retain(|_, programs| programs.is_none());
        }
        match self.1.take() {
            None => rehearsed.remove(&self.0),
            programs => rehearsed.insert(self.0, programs),
        };
    }
}

impl Subtree {
    fn input_programs(&self, index: usize, device: Device) -> Vec<String> {
        match device_input(&self.inputs[index], self.scope) {
            Some(node) => node.programs(device),
            None => upload_sources(
                &self.inputs[index].schema(),
                self.pipeline.bound.columns(index),
            ),
        }
    }

    pub fn programs(&self, device: Device) -> Vec<String> {
        let below = (0..self.inputs.len()).flat_map(|index| self.input_programs(index, device));
        below.chain(self.pipeline.bound.programs(device)).collect()
    }

    pub fn is_settled(&self) -> bool {
        self.inputs
            .iter()
            .filter_map(|input| device_input(input, self.scope))
            .all(|node| node.is_settled())
    }

    pub fn is_cached(&self) -> bool {
        let mut nodes = self
            .inputs
            .iter()
            .map(|input| device_input(input, self.scope));
        nodes.all(|node| node.is_some_and(DeviceNode::is_cached))
    }

    /// Loads the scans below, and binds each node to what it will get. Its kernels are asked for at once.
    pub fn load(
        &self,
        context: &Arc<TaskContext>,
        device: Device,
        urgency: Urgency,
    ) -> BoxFuture<'static, Result<Loaded>> {
        let inputs = self.inputs.iter().enumerate().map(|(index, input)| {
            match device_input(input, self.scope).filter(|node| !node.is_settled()) {
                Some(node) => node.load(context, device, urgency),
                None => futures::future::ok(Loaded {
                    programs: self.input_programs(index, device),
                    ..Loaded::default()
                })
                .boxed(),
            }
        });
        let (inputs, pipeline) = (try_join_all(inputs), self.pipeline.clone());
        async move {
            let (mut all, mut supplies) = (Loaded::default(), Vec::new());
            for (loaded, expected) in inputs.await?.into_iter().zip(&pipeline.inputs) {
                supplies.push(loaded.supply.unwrap_or_else(|| expected.supply.clone()));
                all.programs.extend(loaded.programs);
                all.slots.extend(loaded.slots);
            }
            let bound = pipeline.over(supplies)?.bound;
            all.programs.extend(bound.programs(device));
            Ok(Loaded {
                supply: bound.supply(),
                ..all
            })
        }
        .boxed()
    }

    fn key(&self, device: Device, gpu: &Gpu) -> u64 {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        HASHER.hash_one((
            self.programs(device),
            gpu.ordinal,
            gpu.cache_limit.is_zero(),
        ))
    }

    /// Asks for all the kernels at once, for a query that will wait for them. The result holds what it loaded.
    pub async fn preload(&self, gpu: &Gpu, context: &Arc<TaskContext>) -> Result<Loaded> {
        let device = gpu.open().await?;
        if self.is_settled() {
            Gpu::preload(device, &self.programs(device), Urgency::Soon);
            return Ok(Loaded::default());
        }
        let loaded = self.load(context, device, Urgency::Soon).await?;
        Gpu::preload(device, &loaded.programs, Urgency::Soon);
        drop(Rehearsal(
            self.key(device, gpu),
            Some(loaded.programs[..].into()),
        ));
        Ok(loaded)
    }

    /// Whether the device should run it now, as that is expected to `gain` so many seconds once it is ready.
    /// If not, what it lacks is got in the background.
    pub async fn is_worth_running(&self, gpu: &Gpu, context: &Arc<TaskContext>, gain: f64) -> bool {
        let waiting = COMPILING_SECONDS + self.pipeline.bound.compile_seconds();
        let device = match Device::opened(gpu.ordinal) {
            Some(Err(error)) => {
                Gpu::warn(&error);
                return false;
            }
            Some(Ok(device)) => Some(device),
            None if gain > waiting + STARTING_SECONDS => {
                let ordinal = gpu.ordinal;
                match blocking(move || Ok(Device::open(ordinal).inspect_err(Gpu::warn)?)).await {
                    Ok(device) => Some(device),
                    Err(_) => return false,
                }
            }
            None => None,
        };
        if let Some(device) = device {
            let programs = match self.is_settled() {
                true => Some(self.programs(device).into()),
                false => REHEARSED
                    .lock()
                    .get(&self.key(device, gpu))
                    .cloned()
                    .flatten()
                    .filter(|_| gain >= 0.),
            };
            if gain > waiting
                || programs
                    .as_ref()
                    .is_some_and(|programs| Gpu::preload(device, programs, Urgency::Later))
            {
                // While anything is cached, the card is measured in the background.
                return (self.is_cached() && gpu.had_room(device)) || gpu.has_room(device);
            } else if programs.is_some() {
                return false;
            }
        }
        let (this, gpu, context) = (self.clone(), gpu.clone(), Arc::clone(context));
        tokio::spawn(async move {
            this.rehearse(&gpu, &context)
                .await
                .inspect_err(|error| log::debug!("{error}"))
        });
        false
    }

    async fn rehearse(&self, gpu: &Gpu, context: &Arc<TaskContext>) -> Result<()> {
        let ordinal = gpu.ordinal;
        let device = blocking(move || Ok(Device::open(ordinal).inspect_err(Gpu::warn)?)).await?;
        if self.is_settled() {
            Gpu::preload(device, &self.programs(device), Urgency::Later);
            return Ok(());
        }
        let key = self.key(device, gpu);
        if !gpu.has_room(device) || REHEARSED.lock().insert(key, None) == Some(None) {
            return Ok(());
        }
        let mut rehearsal = Rehearsal(key, None);
        let programs = self.load(context, device, Urgency::Later).await?.programs;
        Gpu::preload(device, &programs, Urgency::Later);
        rehearsal.1 = Some(programs.into());
        Ok(())
    }
}
