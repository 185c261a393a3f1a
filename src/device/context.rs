use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, mem};

use parking_lot::Mutex;

use super::budget::{Account, Budget};
use super::compiler::Target;
use super::current::Current;
use super::driver::{Handle, call, sys};
use super::error::{Error, Result, Status, check, lost};
use super::libraries;
use super::programs::Programs;
use super::rates::Rates;
use super::spares::Spares;
use super::staging::{Staging, StagingPools};
use super::stream::{Queue, Stream};
use crate::settings::BackEnd;

const OLDEST_CAPABILITY: (i32, i32) = (7, 5);

/// The outcome of opening each card so far. An open card stays open for the life of the process.
static OPENED: Mutex<BTreeMap<usize, Result<Device>>> = Mutex::new(BTreeMap::new());

/// One GPU. Copies of it share a context, memory pools and compiled kernels.
#[derive(Clone, Copy)]
pub struct Device(pub(super) &'static Context);

pub(super) struct Context {
    raw: Handle<sys::CUctx_st>,
    pub ordinal: usize,
    pub pool: Handle<sys::CUmemPoolHandle_st>,
    pub target: Target,
    pub rates: OnceLock<Rates>,
    pub programs: Programs,
    pub staging: StagingPools,
    pub budget: Budget,
    pub spares: Spares,
    pub launches: AtomicU64,
    pub idle_queues: Mutex<Vec<&'static Queue>>,
    name: String,
    capability: (i32, i32),
    multiprocessors: usize,
    shared_bytes: usize,
    pub memory_bytes: usize,
}

impl Device {
    /// Opens the GPU with the given number, counting from 0.
    pub fn open(ordinal: usize) -> Result<Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        if let Some(outcome) = Self::opened(ordinal) {
            return outcome;
        }
        let _one_at_a_time = OPENING.lock();
        Self::opened(ordinal).unwrap_or_else(|| {
            let outcome = Context::new(ordinal).map(|context| Self(Box::leak(Box::new(context))));
            let outcome = outcome.and_then(|device| device.measure_memory().map(|()| device));
            // A card that is full or busy now may be free later.
            if matches!(outcome, Ok(_) | Err(Error::Unavailable(_))) {
                OPENED.lock().insert(ordinal, outcome.clone());
            }
            outcome
        })
    }

    /// The outcome of [`Self::open`], if it is known without waiting.
    pub(crate) fn opened(ordinal: usize) -> Option<Result<Self>> {
        lost()
            .map(Err)
            .or_else(|| OPENED.lock().get(&ordinal).cloned())
    }

    /// Fails if the card is known to be unusable, without the cost of starting it. NVRTC is looked for only if the card
    /// `is_needed`.
    pub(crate) fn probe(ordinal: usize, is_needed: bool) -> Result<()> {
        match is_needed {
            true => libraries::load().map(drop)?,
            false => libraries::check_cheaply()?,
        }
        let is_for_good = |outcome: &Result<Self>| matches!(outcome, Err(Error::Unavailable(_)));
        let started = || Self::ready(ordinal).filter(is_for_good);
        Self::opened(ordinal).or_else(started).transpose().map(drop)
    }

    /// The card's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The page-locked host memory that is held for copies to and from this card.
    pub fn page_locked_bytes(&self) -> usize {
        self.0.staging.bytes()
    }

    /// The kernels that this process has launched on the card.
    pub fn kernel_launches(&self) -> u64 {
        self.0.launches.load(Ordering::Relaxed)
    }

    /// Waits for all the work that any library has queued on it.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _current = self.bind()?;
        // SAFETY: the context is current.
        check(unsafe { call!(cuCtxSynchronize()) }, "finish its work")
    }

    /// A new stream, whose allocations are limited only by the card. Its work waits for its kernels to be compiled.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(BackEnd::Compiled)
    }

    pub(crate) fn stream_with(&self, back_end: BackEnd) -> Result<Stream> {
        let account = Account::new(Arc::default(), *self);
        account.session.choice.set(back_end);
        Stream::new(account, Staging::LARGEST, false)
    }

    pub(crate) fn capability(&self) -> (i32, i32) {
        self.0.capability
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.0.memory_bytes
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        self.0.multiprocessors
    }

    /// The most shared memory that a block can have.
    pub(crate) fn shared_bytes(&self) -> usize {
        self.0.shared_bytes
    }

    pub(super) fn bind(&self) -> Result<Current> {
        Current::new(self.0.raw, self.0.ordinal)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.0.name).finish()
    }
}

impl Context {
    fn new(ordinal: usize) -> Result<Self> {
        use sys::CUdevice_attribute::*;

        libraries::load()?;
        let card = Card::find(ordinal)?;
        let target = card.target()?;
        let (mut raw, mut memory_bytes) = (Handle::default(), 0);
        // SAFETY: the card is valid, and each call writes only the value passed to it.
        unsafe {
            check(
                call!(cuDeviceTotalMem_v2(&mut memory_bytes, card.0)),
                "read the memory size",
            )?;
            check(
                call!(cuDevicePrimaryCtxRetain(&mut raw.0, card.0)),
                "create a context",
            )?;
        }
        let _current = Current::new(raw, ordinal)?;
        let count = |attribute| card.attribute(attribute).map(|value| value as usize);
        Ok(Self {
            raw,
            ordinal,
            pool: card.memory_pool()?,
            target,
            rates: OnceLock::new(),
            programs: Programs::default(),
            staging: StagingPools::default(),
            budget: Budget::default(),
            spares: Spares::default(),
            launches: AtomicU64::new(0),
            idle_queues: Mutex::default(),
            name: card.name()?,
            capability: card.capability()?,
            multiprocessors: count(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: count(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            memory_bytes,
        })
    }
}

/// A card that the driver has listed.
pub(super) struct Card(c_int);

impl Card {
    /// How many there are: one or more. The driver's library must be loaded.
    pub fn count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: the call takes no memory.
        match unsafe { call!(cuInit(0)) } {
            Status::SUCCESS => {
                // SAFETY: the call writes one integer.
                let status = unsafe { call!(cuDeviceGetCount(&mut count)) };
                check(status, "count the GPUs")?;
            }
            Status::NO_DEVICE => {}
            status => {
                return Err(Error::Driver(format!(
                    "start ({status}). Check that `nvidia-smi` works"
                )));
            }
        }
        match count {
            0 => Err(Error::Unavailable(
                "the NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into(),
            )),
            _ => Ok(count as usize),
        }
    }

    pub fn find(ordinal: usize) -> Result<Self> {
        let (count, mut card) = (Self::count()?, 0);
        if ordinal >= count {
            return Err(Error::Unavailable(format!(
                "cuda.device is {ordinal}, and the GPUs here are numbered 0 to {}",
                count - 1
            )));
        }
        // SAFETY: the call writes one integer.
        let status = unsafe { call!(cuDeviceGet(&mut card, ordinal as i32)) };
        check(status, "find the GPU").map(|()| Self(card))
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0; 256];
        // SAFETY: the driver writes at most 255 bytes, so the last one still ends the string.
        unsafe {
            check(
                call!(cuDeviceGetName(name.as_mut_ptr(), 255, self.0)),
                "name the GPU",
            )?;
            Ok(CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned())
        }
    }

    fn capability(&self) -> Result<(i32, i32)> {
        use sys::CUdevice_attribute::*;
        Ok((
            self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ))
    }

    /// What to compile for, or why the card cannot be used.
    pub fn target(&self) -> Result<Target> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        let (name, capability) = (self.name()?, self.capability()?);
        if capability < OLDEST_CAPABILITY {
            return Err(Error::Unavailable(format!(
                "{name} has compute capability {}.{}, and {}.{} (Turing) or newer is needed",
                capability.0, capability.1, OLDEST_CAPABILITY.0, OLDEST_CAPABILITY.1
            )));
        }
        if self.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(Error::Unavailable(format!(
                "{name} does not offer stream-ordered memory allocation"
            )));
        }
        let (nvrtc, architecture) = libraries::compiler_for(&name, capability)?;
        Ok(Target {
            nvrtc,
            architecture,
        })
    }

    pub fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the call writes one integer.
        let status = unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.0)) };
        check(status, "describe the GPU").map(|()| value)
    }

    /// A pool of our own, which keeps freed memory: mapping it again would cost more than a query.
    fn memory_pool(&self) -> Result<Handle<sys::CUmemPoolHandle_st>> {
        let (mut pool, mut threshold) = (Handle::default(), u64::MAX);
        let on_card = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
        // SAFETY: zeros are valid properties. A location is its type and its id in every version of the bindings,
        // though they declare the id in different ways. The card is valid, and the first call writes one handle.
        unsafe {
            let properties = sys::CUmemPoolProps {
                allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                location: mem::transmute::<[c_int; 2], sys::CUmemLocation>([on_card, self.0]),
                ..mem::zeroed()
            };
            check(
                call!(cuMemPoolCreate(&mut pool.0, &properties)),
                "create a memory pool",
            )?;
            let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            let status = call!(cuMemPoolSetAttribute(
                pool.0,
                attribute,
                (&raw mut threshold).cast()
            ));
            check(status, "set up a memory pool")?;
        }
        Ok(pool)
    }
}
