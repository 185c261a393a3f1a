//! The driver's functions. Each is safe on the terms of NVIDIA's documentation: its pointers are
//! valid. A handle is a reference to an object that lives for ever.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use crate::card::{Card, MOST_SHARED_BYTES, MULTIPROCESSORS};
use crate::image;
use crate::launch::Launch;
use crate::memory::Heap;
use crate::module::{Function, Module};
use crate::settings::{Call, SETTINGS};
use crate::status::{Error, Result, fatal, refuse};
use crate::stream::{Event, Stream};

static PAGE_LOCKED: Heap = Heap::new(usize::MAX);
/// The caller's own memory that is locked: its bytes by its address, and what each queued copy from it holds.
static REGISTERED: Mutex<BTreeMap<usize, (usize, Arc<()>)>> = Mutex::new(BTreeMap::new());

fn registered(address: usize, bytes: usize) -> Option<Arc<()>> {
    let all = REGISTERED.lock();
    let (start, (locked, copies)) = all.range(..=address).next_back()?;
    (address + bytes <= start + locked).then(|| Arc::clone(copies))
}

/// Defines C functions whose bodies give a [`Result`].
macro_rules! calls {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            status(|| $body)
        }
    )*};
}

fn status(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(|error| error as c_int, |()| 0)
}

fn give<T>(output: *mut T, value: T) -> Result {
    if output.is_null() {
        return refuse(Error::InvalidValue, "the place for a result is null");
    }
    // SAFETY: every caller passes on a pointer that it was given for this result.
    unsafe { output.write(value) };
    Ok(())
}

fn handle<T>(object: T) -> &'static T {
    Box::leak(Box::new(object))
}

/// The stream of a handle, if the calling thread may use it.
fn usable(stream: *const Stream) -> Result<&'static Stream> {
    // 0, 1 and 2 name the default streams.
    if stream as usize <= 2 {
        return refuse(Error::InvalidHandle, "the default stream must not be used");
    }
    // SAFETY: any other handle came from `cuStreamCreate`.
    let stream = unsafe { &*stream };
    stream.card.require().map(|()| stream)
}

fn inject(call: Call, error: Error) -> Result {
    call.failure()
        .map_or(Ok(()), |status| Err(status.map_or(error, Error::numbered)))
}

fn unknown<T>(what: &str, number: c_int) -> Result<T> {
    refuse(
        Error::InvalidValue,
        format_args!("{what} {number} is not emulated"),
    )
}

/// Queues a copy between two allocations.
fn copy(stream: &Stream, to: (&Heap, usize), from: (&Heap, usize), bytes: usize) -> Result {
    if to.1.abs_diff(from.1) < bytes {
        return refuse(Error::InvalidValue, "the two ranges of a copy overlap");
    }
    let (to, from) = (to.0.place(to.1, bytes)?, from.0.place(from.1, bytes)?);
    // SAFETY: each range lies in an allocation, which its place keeps alive.
    stream.submit(move || unsafe { to.pointer().copy_from(from.pointer(), bytes) });
    Ok(())
}

// Cards and contexts.
calls! {
    fn cuInit(_flags: u32) {
        Card::start_all()
    }

    fn cuDriverGetVersion(version: *mut c_int) {
        give(version, 13000)
    }

    fn cuDeviceGetCount(count: *mut c_int) {
        give(count, Card::all()?.len() as c_int)
    }

    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        Card::numbered(ordinal)?;
        give(device, ordinal)
    }

    fn cuDeviceGetName(name: *mut u8, capacity: c_int, device: c_int) {
        Card::numbered(device)?;
        let text = b"emulated GPU".iter().take((capacity - 1).max(0) as usize).chain(&[0]);
        text.enumerate().try_for_each(|(at, &byte)| give(name.wrapping_add(at), byte))
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) {
        const MULTIPROCESSOR_COUNT: c_int = 16;
        const MEMORY_CLOCK_RATE: c_int = 36;
        const GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
        const CAPABILITY_MAJOR: c_int = 75;
        const CAPABILITY_MINOR: c_int = 76;
        const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
        const MEMORY_POOLS_SUPPORTED: c_int = 115;
        Card::numbered(device)?;
        give(value, match attribute {
            MULTIPROCESSOR_COUNT => MULTIPROCESSORS as c_int,
            MEMORY_CLOCK_RATE => 5_001_000,
            GLOBAL_MEMORY_BUS_WIDTH => 256,
            CAPABILITY_MAJOR => SETTINGS.capability.0,
            CAPABILITY_MINOR => SETTINGS.capability.1,
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => MOST_SHARED_BYTES as c_int,
            MEMORY_POOLS_SUPPORTED => 1,
            _ => unknown("device attribute", attribute)?,
        })
    }

    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) {
        Card::numbered(device)?;
        give(bytes, SETTINGS.memory)
    }

    fn cuDevicePrimaryCtxRetain(context: *mut &Card, device: c_int) {
        inject(Call::Context, Error::Unavailable)?;
        give(context, Card::numbered(device)?)
    }

    fn cuCtxGetCurrent(context: *mut Option<&'static Card>) {
        give(context, Card::current())
    }

    fn cuCtxSetCurrent(context: Option<&'static Card>) {
        Card::bind(context);
        Ok(())
    }
}

/// The start of `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    _kinds: [c_int; 3],
    device: c_int,
}

// Memory.
calls! {
    fn cuMemPoolCreate(pool: *mut &Card, properties: &PoolProperties) {
        give(pool, Card::numbered(properties.device)?)
    }

    fn cuMemPoolSetAttribute(_pool: &Card, _attribute: c_int, _value: *mut c_void) {
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: &Card, attribute: c_int, value: *mut usize) {
        const RESERVED_MEM_CURRENT: c_int = 5;
        match attribute {
            RESERVED_MEM_CURRENT => give(value, SETTINGS.memory - pool.heap.available()),
            _ => unknown("pool attribute", attribute),
        }
    }

    fn cuMemPoolTrimTo(pool: &Card, _bytes: usize) {
        pool.check()
    }

    fn cuMemGetInfo_v2(available: *mut usize, total: *mut usize) {
        give(available, Card::bound()?.heap.available())?;
        give(total, SETTINGS.memory)
    }

    fn cuMemAllocFromPoolAsync(
        address: *mut usize,
        bytes: usize,
        pool: &Card,
        stream: *const Stream,
    ) {
        usable(stream)?;
        pool.require()?;
        inject(Call::Alloc, Error::OutOfMemory)?;
        give(address, pool.heap.allocate(bytes)?)
    }

    fn cuMemFreeAsync(address: usize, stream: *const Stream) {
        let stream = usable(stream)?;
        stream.free(stream.card.heap.remove(address)?);
        Ok(())
    }

    fn cuMemHostAlloc(address: *mut usize, bytes: usize, _flags: u32) {
        Card::bound()?;
        inject(Call::HostAlloc, Error::OutOfMemory)?;
        give(address, PAGE_LOCKED.allocate(bytes)?)
    }

    fn cuMemFreeHost(address: usize) {
        Card::bound()?;
        PAGE_LOCKED.remove(address)?.retire();
        Ok(())
    }

    fn cuMemHostRegister_v2(address: usize, bytes: usize, _flags: u32) {
        Card::bound()?;
        inject(Call::HostAlloc, Error::OutOfMemory)?;
        REGISTERED.lock().insert(address, (bytes, Arc::default()));
        Ok(())
    }

    fn cuMemHostUnregister(address: usize) {
        Card::bound()?;
        let (_, copies) = REGISTERED.lock().remove(&address).ok_or(Error::InvalidValue)?;
        if Arc::strong_count(&copies) > 1 {
            fatal(format_args!("host memory was unlocked before a copy from it had run"));
        }
        Ok(())
    }

    fn cuMemsetD8Async(to: usize, value: u8, bytes: usize, stream: *const Stream) {
        let stream = usable(stream)?;
        let to = stream.card.heap.place(to, bytes)?;
        // SAFETY: the range lies in an allocation, which its place keeps alive.
        stream.submit(move || unsafe { to.pointer().write_bytes(value, bytes) });
        Ok(())
    }

    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: *const Stream) {
        let stream = usable(stream)?;
        inject(Call::Copy, Error::InvalidValue)?;
        copy(stream, (&stream.card.heap, to), (&stream.card.heap, from), bytes)
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: *const Stream) {
        let stream = usable(stream)?;
        inject(Call::Copy, Error::InvalidValue)?;
        if PAGE_LOCKED.contains(from as usize) {
            return copy(stream, (&stream.card.heap, to), (&PAGE_LOCKED, from as usize), bytes);
        }
        let to = stream.card.heap.place(to, bytes)?;
        if let Some(copies) = registered(from as usize, bytes) {
            let from = from as usize;
            stream.submit(move || {
                // SAFETY: the range lies in an allocation, and the source is locked while this holds its count.
                unsafe { to.pointer().copy_from(from as *const u8, bytes) };
                drop(copies);
            });
            return Ok(());
        }
        // SAFETY: the caller vouches for pageable memory, which is read before the call returns.
        let staged = unsafe { slice::from_raw_parts(from, bytes) }.to_vec();
        // SAFETY: the range lies in an allocation, which its place keeps alive.
        stream.submit(move || unsafe { to.pointer().copy_from(staged.as_ptr(), bytes) });
        Ok(())
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, bytes: usize, stream: *const Stream) {
        let stream = usable(stream)?;
        inject(Call::Copy, Error::InvalidValue)?;
        if PAGE_LOCKED.contains(to as usize) {
            return copy(stream, (&PAGE_LOCKED, to as usize), (&stream.card.heap, from), bytes);
        }
        let from = stream.card.heap.place(from, bytes)?;
        stream.synchronize()?;
        // SAFETY: the caller vouches for pageable memory, which is written before the call returns.
        unsafe { to.copy_from(from.pointer(), bytes) };
        Ok(())
    }
}

// Streams and events.
calls! {
    fn cuStreamCreate(stream: *mut &Stream, _flags: u32) {
        let new = handle(Stream::new(Card::bound()?));
        new.card.streams.lock().push(new);
        give(stream, new)
    }

    fn cuCtxSynchronize() {
        let streams = Card::bound()?.streams.lock().clone();
        streams.iter().try_for_each(|stream| stream.synchronize())
    }

    fn cuStreamSynchronize(stream: *const Stream) {
        usable(stream)?.synchronize()
    }

    fn cuStreamWaitEvent(stream: *const Stream, event: &Event, _flags: u32) {
        usable(stream)?.follow(event);
        Ok(())
    }

    fn cuEventCreate(event: *mut &Event, flags: u32) {
        const DISABLE_TIMING: u32 = 2;
        give(event, handle(Event::new(Card::bound()?, flags & DISABLE_TIMING == 0)))
    }

    fn cuEventRecord(event: &Event, stream: *const Stream) {
        event.card.require()?;
        event.record(usable(stream)?);
        Ok(())
    }

    fn cuEventQuery(event: &Event) {
        Card::bound()?;
        event.query()
    }

    fn cuEventSynchronize(event: &Event) {
        Card::bound()?;
        event.synchronize()
    }

    fn cuEventElapsedTime(milliseconds: *mut f32, start: &Event, end: &Event) {
        Card::bound()?;
        give(milliseconds, end.time()?.saturating_sub(start.time()?).as_secs_f32() * 1e3)
    }
}

// Kernels.
calls! {
    fn cuModuleLoadData(module: *mut &Module, image: *const u8) {
        let card = Card::bound()?;
        // SAFETY: the caller passes a whole image.
        let Some((source, object)) = (unsafe { image::decode(image) }) else {
            return refuse(Error::InvalidImage, "the image is not from the emulator's NVRTC");
        };
        if let Some(folder) = &SETTINGS.sources
            && let Err(error) = source.record(folder)
        {
            fatal(format_args!("a program was not recorded in {folder:?}: {error}"));
        }
        give(module, handle(Module::load(card, object.into())))
    }

    fn cuModuleUnload(module: &Module) {
        module.unload();
        Ok(())
    }

    fn cuModuleGetFunction(function: *mut &Function, module: &'static Module, name: *const c_char) {
        // SAFETY: the name is a C string.
        let found = module.function(&unsafe { CStr::from_ptr(name) }.to_string_lossy())?;
        found.card.require()?;
        give(function, found)
    }

    fn cuFuncSetAttribute(function: &Function, attribute: c_int, value: c_int) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
        const PREFERRED_SHARED_MEMORY_CARVEOUT: c_int = 9;
        function.card.require()?;
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => function.allow_shared(value as usize),
            PREFERRED_SHARED_MEMORY_CARVEOUT => Ok(()),
            _ => unknown("function attribute", attribute),
        }
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int,
        function: &Function,
        threads: c_int,
        shared_bytes: usize,
    ) {
        function.card.require()?;
        give(blocks, function.resident_blocks(threads as usize, shared_bytes) as c_int)
    }

    fn cuLaunchKernel(
        function: &'static Function,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: *const Stream,
        arguments: *const *const u8,
        _extra: *mut c_void,
    ) {
        let stream = usable(stream)?;
        function.card.require()?;
        inject(Call::Launch, Error::LaunchOutOfResources)?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // SAFETY: the caller passes a value for each of the kernel's parameters.
        let launch = unsafe { Launch::new(function, grid, block, shared_bytes as _, arguments) }?;
        let seed = SETTINGS.seed.rotate_left(32) ^ stream.position();
        match Call::Trap.fails() {
            true => stream.submit(|| function.card.lose()),
            false => stream.submit(move || match function.is_gone.load(Ordering::SeqCst) {
                true => fatal(format_args!("kernel `{}` ran after it was unloaded", function.name)),
                false => launch.run(seed),
            }),
        }
        Ok(())
    }
}
