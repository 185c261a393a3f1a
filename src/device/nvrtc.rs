//! Compiles CUDA C++ with NVRTC.
//!
//! These bindings are our own, as cudarc loads NVRTC only by name, and so finds none in a pip package.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;

use super::error::{Error, Result};
use super::headers::Header;

type Program = *mut c_void;
type Texts = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;

type Callback = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

/// A loaded NVRTC.
pub(super) struct Nvrtc {
    pub version: (c_int, c_int),
    /// Those that it compiles for, such as 90 for `sm_90`.
    pub architectures: Vec<c_int>,
    create: Create,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    /// From NVRTC 12.8 on, a compile asks a callback between its phases whether to stop.
    set_callback: Option<unsafe extern "C" fn(Program, Callback, *mut c_void) -> c_int>,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    _libraries: Vec<Library>,
}

impl Nvrtc {
    /// # Safety
    /// The functions of `library` that have NVRTC's names must have NVRTC's types.
    pub unsafe fn new(
        library: Library,
        mut dependencies: Vec<Library>,
    ) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the caller vouches for the types, and the library lives as long as the pointers.
        unsafe {
            let mut version = (0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut version.0,
                &mut version.1,
            );
            type List = unsafe extern "C" fn(*mut c_int) -> c_int;
            let mut count = 0;
            library.get::<List>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            library.get::<List>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            Ok(Self {
                version,
                architectures,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                set_callback: library.get("nvrtcSetFlowCallback").ok().map(|found| *found),
                log: (
                    *library.get("nvrtcGetProgramLogSize")?,
                    *library.get("nvrtcGetProgramLog")?,
                ),
                cubin: (
                    *library.get("nvrtcGetCUBINSize")?,
                    *library.get("nvrtcGetCUBIN")?,
                ),
                _libraries: {
                    dependencies.push(library);
                    dependencies
                },
            })
        }
    }

    /// Compiles `source`, which may include `headers`, to machine code. It may fail early once it `is_cancelled`.
    pub fn cubin(
        &self,
        source: &str,
        headers: &[Header],
        options: &[String],
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<u8>> {
        let source = CStrings::new([source])?;
        let names = CStrings::new(headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(headers.iter().map(|header| header.1))?;
        let options = CStrings::new(options.iter().map(String::as_str))?;
        let mut program = ptr::null_mut();
        // SAFETY: each list holds as many C strings as is passed beside it, and outlives the
        // program, which is used only between its creation and its destruction.
        unsafe {
            let status = (self.create)(
                &mut program,
                source.pointers[0],
                c"program.cu".as_ptr(),
                texts.len(),
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            if status != 0 {
                return Err(Error::Compile(format!("NVRTC gave status {status}")));
            }
            if let Some(set_callback) = self.set_callback {
                set_callback(program, ask, (&raw const is_cancelled).cast_mut().cast());
            }
            let read = |(size, bytes): (GetSize, GetBytes)| {
                let mut length = 0;
                size(program, &mut length);
                let mut output = vec![0; length];
                bytes(program, output.as_mut_ptr());
                output
            };
            let result = match (self.compile)(program, options.len(), options.pointers.as_ptr()) {
                0 => Ok(read(self.cubin)),
                status => Err(Error::Compile(format!(
                    "NVRTC {}.{} gave status {status}: {}",
                    self.version.0,
                    self.version.1,
                    String::from_utf8_lossy(&read(self.log)).trim_end_matches('\0')
                ))),
            };
            (self.destroy)(&mut program);
            result
        }
    }
}

/// # Safety
/// `is_cancelled` must point at the argument of that name of a running [`Nvrtc::cubin`].
unsafe extern "C" fn ask(is_cancelled: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe { (*is_cancelled.cast::<&dyn Fn() -> bool>())() }.into()
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let texts = texts
            .into_iter()
            .map(CString::new)
            .collect::<std::result::Result<Vec<_>, _>>()
            .map_err(|error| Error::Compile(error.to_string()))?;
        Ok(Self {
            pointers: texts.iter().map(|text| text.as_ptr()).collect(),
            _texts: texts,
        })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
