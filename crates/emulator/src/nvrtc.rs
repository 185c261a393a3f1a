//! NVRTC's functions. Each is safe on the terms of NVIDIA's documentation: its pointers are valid,
//! and a program is used by one thread at a time.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::compiler;
use crate::image::{self, File, Source};
use crate::settings::Call;

/// Those of NVRTC 12.4 that the product may ask for.
const ARCHITECTURES: [c_int; 6] = [75, 80, 86, 87, 89, 90];

const SUCCESS: c_int = 0;
const OUT_OF_MEMORY: c_int = 1;
const COMPILATION_FAILED: c_int = 6;

pub struct Program {
    source: Source,
    log: Vec<u8>,
    image: Vec<u8>,
    /// Says whether to stop compiling, and what it is given.
    callback: Option<(Callback, *mut c_void)>,
}

type Callback = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

/// # Safety
/// `list` must hold `count` C strings.
unsafe fn texts(list: *const *const c_char, count: c_int) -> Vec<String> {
    (0..count as usize)
        // SAFETY: the caller vouches for the list.
        .map(|i| unsafe { CStr::from_ptr(*list.add(i)) })
        .map(|text| text.to_string_lossy().into_owned())
        .collect()
}

/// The minor version keeps a cache of compiled programs from outliving a change to the emulator.
#[unsafe(no_mangle)]
pub extern "C" fn nvrtcVersion(major: &mut c_int, minor: &mut c_int) -> c_int {
    (*major, *minor) = (13, compiler::fingerprint());
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvrtcGetNumSupportedArchs(count: &mut c_int) -> c_int {
    *count = ARCHITECTURES.len() as c_int;
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvrtcGetSupportedArchs(list: &mut [c_int; ARCHITECTURES.len()]) -> c_int {
    *list = ARCHITECTURES;
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvrtcCreateProgram(
    program: &mut *mut Program,
    source: *const c_char,
    _name: *const c_char,
    count: c_int,
    headers: *const *const c_char,
    names: *const *const c_char,
) -> c_int {
    // SAFETY: the source is a C string, and each list holds `count` of them.
    let (source, names, headers) = unsafe {
        (
            CStr::from_ptr(source),
            texts(names, count),
            texts(headers, count),
        )
    };
    let mut files = vec![File::new("program.cu", source.to_bytes())];
    files.extend(
        names
            .iter()
            .zip(headers)
            .map(|(name, text)| File::new(name, text)),
    );
    *program = Box::into_raw(Box::new(Program {
        source: Source(files),
        log: vec![0],
        image: Vec::new(),
        callback: None,
    }));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvrtcSetFlowCallback(
    program: &mut Program,
    callback: Callback,
    payload: *mut c_void,
) -> c_int {
    program.callback = Some((callback, payload));
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvrtcCompileProgram(
    program: &mut Program,
    count: c_int,
    options: *const *const c_char,
) -> c_int {
    if Call::Compile.fails() {
        return OUT_OF_MEMORY;
    }
    // SAFETY: the list holds `count` C strings.
    let options = unsafe { texts(options, count) };
    program
        .source
        .0
        .push(File::new("options", options.join("\n")));
    // SAFETY: the callback is given its own payload.
    let ask = |(callback, payload): (Callback, _)| unsafe { callback(payload, std::ptr::null_mut()) } != 0;
    match compiler::compile(&program.source, || program.callback.is_some_and(ask)) {
        Ok(object) => {
            program.image = image::encode(&program.source, object);
            SUCCESS
        }
        Err(error) => {
            program.log = format!("{error}\0").into_bytes();
            COMPILATION_FAILED
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvrtcDestroyProgram(program: &mut *mut Program) -> c_int {
    // SAFETY: `nvrtcCreateProgram` made it from a box.
    drop(unsafe { Box::from_raw(std::mem::take(program)) });
    SUCCESS
}

macro_rules! output {
    ($size:ident, $read:ident, $field:ident) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $size(program: &Program, size: &mut usize) -> c_int {
            *size = program.$field.len();
            SUCCESS
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $read(program: &Program, target: *mut u8) -> c_int {
            // SAFETY: the target has the size that the function above gave.
            unsafe { target.copy_from(program.$field.as_ptr(), program.$field.len()) };
            SUCCESS
        }
    };
}

output!(nvrtcGetProgramLogSize, nvrtcGetProgramLog, log);
output!(nvrtcGetCUBINSize, nvrtcGetCUBIN, image);
