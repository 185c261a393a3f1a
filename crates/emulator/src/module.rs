//! A loaded program, and the limits of its kernels.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::card::{Card, DEFAULT_SHARED_BYTES, MOST_SHARED_BYTES, MOST_THREADS};
use crate::instance::Instance;
use crate::status::{Error, Result, refuse};

/// Fewer than a card's, since every resident block is in flight and needs a copy of the program.
const MOST_RESIDENT_BLOCKS: usize = 2;
const SHARED_UNIT: &str = "bytes of static and dynamic shared memory";

pub struct Module(Vec<Function>);

pub struct Function {
    pub card: &'static Card,
    pub name: String,
    pub object: Arc<[u8]>,
    /// Its place in the program's table of kernels.
    pub index: usize,
    pub argument_sizes: Vec<u32>,
    /// Whether its module was unloaded.
    pub is_gone: AtomicBool,
    most_threads: usize,
    static_shared_bytes: usize,
    /// Static and dynamic together.
    most_shared_bytes: AtomicUsize,
}

impl Module {
    pub fn load(card: &'static Card, object: Arc<[u8]>) -> Self {
        let instance = Instance::of(&object);
        let kernels = instance.kernels().iter().enumerate();
        let functions = kernels.map(|(index, kernel)| {
            // SAFETY: both are constants of the instance's library.
            let (name, sizes) = unsafe {
                (
                    CStr::from_ptr(kernel.name),
                    std::slice::from_raw_parts(
                        kernel.argument_sizes,
                        kernel.argument_count as usize,
                    ),
                )
            };
            Function {
                card,
                name: name.to_string_lossy().into_owned(),
                object: Arc::clone(&object),
                index,
                is_gone: false.into(),
                argument_sizes: sizes.to_vec(),
                most_threads: MOST_THREADS.min(kernel.most_threads as usize),
                static_shared_bytes: instance.static_shared_bytes()[index],
                most_shared_bytes: DEFAULT_SHARED_BYTES.into(),
            }
        });
        let module = Self(functions.collect());
        instance.release();
        module
    }

    pub fn unload(&self) {
        for function in &self.0 {
            function.is_gone.store(true, Ordering::SeqCst);
        }
    }

    pub fn function(&self, name: &str) -> Result<&Function> {
        match self.0.iter().find(|function| function.name == name) {
            Some(function) => Ok(function),
            None => refuse(Error::NotFound, format_args!("there is no kernel `{name}`")),
        }
    }
}

impl Function {
    pub fn allow_shared(&self, dynamic_bytes: usize) -> Result {
        let bytes = self.static_shared_bytes.saturating_add(dynamic_bytes);
        self.check(SHARED_UNIT, bytes, MOST_SHARED_BYTES)?;
        self.most_shared_bytes.store(bytes, Ordering::SeqCst);
        Ok(())
    }

    pub fn check_block(&self, threads: usize, dynamic_bytes: usize) -> Result {
        self.check("threads a block", threads, self.most_threads)?;
        let allowed = self.most_shared_bytes.load(Ordering::SeqCst);
        self.check(
            SHARED_UNIT,
            self.static_shared_bytes + dynamic_bytes,
            allowed,
        )
    }

    /// How many such blocks one multiprocessor runs at once.
    pub fn resident_blocks(&self, threads: usize, dynamic_bytes: usize) -> usize {
        (MOST_THREADS / threads.max(1))
            .min(MOST_SHARED_BYTES / (self.static_shared_bytes + dynamic_bytes).max(1))
            .min(MOST_RESIDENT_BLOCKS)
    }

    fn check(&self, unit: &str, asked: usize, most: usize) -> Result {
        if asked <= most {
            return Ok(());
        }
        let why = format!("kernel `{}` may have {most} {unit}, not {asked}", self.name);
        refuse(Error::InvalidValue, why)
    }
}
