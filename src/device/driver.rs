//! Calls the driver through cudarc's bindings, without the panics of their loader.
//!
//! cudarc panics on a missing library or function, so each function is looked up here first. It also tries
//! `libcuda.so` before `libcuda.so.1`, and a toolkit has a stub of the first name. Where cudarc would load such a
//! stub, the real driver's function is called with the type that cudarc declares.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::{mem, ptr};

use libloading::Library;

use super::error::Status;

pub(super) use cudarc::driver::sys;

/// A context, pool, stream, event, module or function.
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: any thread may pass a handle to the driver, and nothing else dereferences it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

struct Driver {
    library: Library,
    /// Whether cudarc's loader finds this library too.
    is_cudarcs: bool,
}

fn address_in(library: &Library, function: &str) -> Option<usize> {
    // SAFETY: the symbol is only taken as an address.
    unsafe { library.get::<usize>(function) }.ok().map(|it| *it)
}

static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
    // SAFETY: the initialisers of the driver, and of its stub, are sound to run.
    let open = |name| unsafe { Library::new(name) }.ok();
    let library = open("libcuda.so.1").or_else(|| open("libcuda.so"))?;
    let is_same = |other| address_in(&other, "cuInit") == address_in(&library, "cuInit");
    Some(Driver {
        is_cudarcs: open("libcuda.so").is_none_or(is_same),
        library,
    })
});

pub(super) fn is_installed() -> bool {
    DRIVER.is_some()
}

/// The address of one of the driver's functions, and whether cudarc's binding calls that one.
pub(super) fn find(function: &str) -> Option<(usize, bool)> {
    let driver = DRIVER.as_ref()?;
    Some((address_in(&driver.library, function)?, driver.is_cudarcs))
}

/// The type of one of cudarc's bindings.
pub(super) trait Binding: Sized {
    /// The type of the C function that it calls.
    type Function;

    /// # Safety
    /// `address` must be that of the C function.
    unsafe fn at(self, address: usize) -> Self::Function {
        // SAFETY: a function pointer is an address, and the caller vouches for its type.
        unsafe { mem::transmute_copy(&address) }
    }
}

macro_rules! bindings {
    ($(($($parameter:ident)*))*) => {$(
        impl<$($parameter),*> Binding for unsafe fn($($parameter),*) -> sys::CUresult {
            type Function = unsafe extern "C" fn($($parameter),*) -> c_int;
        }
    )*};
}
bindings!(() (A) (A B) (A B C) (A B C D) (A B C D E F G H I J K));

/// Calls a function of [`sys`], and gives its [`Status`]. It is safe on the terms of NVIDIA's documentation.
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($name:ident($($argument:expr),* $(,)?)) => {{
        use $crate::device::{driver, error::Status};
        static FOUND: std::sync::LazyLock<Option<(usize, bool)>> =
            std::sync::LazyLock::new(|| driver::find(stringify!($name)));
        let binding: unsafe fn($(driver::call!(@inferred $argument)),*) -> _ = driver::sys::$name;
        match *FOUND {
            None => Status::NOT_FOUND,
            Some((_, true)) => Status(binding($($argument),*) as std::ffi::c_int),
            Some((address, false)) => Status(driver::Binding::at(binding, address)($($argument),*)),
        }
    }};
}
pub(super) use call;

/// A function that cudarc cannot give on every driver.
///
/// # Safety
/// `Function` must be the type of the driver's function at `found`.
unsafe fn unbound<Function>(found: Option<(usize, bool)>) -> Option<Function> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    found.map(|(address, _)| unsafe { mem::transmute_copy(&address) })
}

/// The driver's name for `status`. cudarc's binding takes an enum, which cannot hold a code that it does not know.
pub(super) fn name_of(status: Status) -> Option<String> {
    type Function = unsafe extern "C" fn(c_int, &mut *const std::ffi::c_char) -> c_int;
    let mut name = ptr::null();
    // SAFETY: this is the function's type. On success, it has pointed `name` at one of its own C strings.
    unsafe {
        let is_known = unbound::<Function>(find("cuGetErrorName"))?(status.0, &mut name) == 0;
        is_known.then(|| {
            std::ffi::CStr::from_ptr(name)
                .to_string_lossy()
                .into_owned()
        })
    }
}

/// The milliseconds between two events that are over. For CUDA 13, cudarc has only a later version of the
/// function, which drivers before 12.8 lack.
pub(super) fn milliseconds_between(events: [Handle<sys::CUevent_st>; 2]) -> Option<f32> {
    type Function = unsafe extern "C" fn(&mut f32, *mut c_void, *mut c_void) -> c_int;
    static FOUND: LazyLock<Option<(usize, bool)>> = LazyLock::new(|| find("cuEventElapsedTime"));
    let (mut time, [start, end]) = (0., events.map(|event| event.0.cast()));
    // SAFETY: this is the function's type, and events are never destroyed.
    unsafe { (unbound::<Function>(*FOUND)?(&mut time, start, end) == 0).then_some(time) }
}

/// Loads each function of a module. Drivers before 12.4 cannot, and cudarc's bindings for them lack the calls.
pub(super) fn load_functions(module: Handle<sys::CUmod_st>) -> Status {
    type Count = unsafe extern "C" fn(&mut u32, sys::CUmodule) -> c_int;
    type List = unsafe extern "C" fn(*mut sys::CUfunction, u32, sys::CUmodule) -> c_int;
    type Load = unsafe extern "C" fn(sys::CUfunction) -> c_int;
    // SAFETY: these are the functions' types, the module is loaded, and the list has the length that is given.
    let attempt = || unsafe {
        let mut count = 0;
        unbound::<Count>(find("cuModuleGetFunctionCount"))?(&mut count, module.0);
        let mut functions = vec![ptr::null_mut(); count as usize];
        let list = unbound::<List>(find("cuModuleEnumerateFunctions"))?;
        (list(functions.as_mut_ptr(), count, module.0) == 0).then_some(())?;
        let load = unbound::<Load>(find("cuFuncLoad"))?;
        functions.into_iter().map(|it| load(it)).find(|it| *it != 0)
    };
    attempt().map_or(Status::SUCCESS, Status)
}
