//! The order of work, and the driver's rules.

use super::*;
use crate::status::Error;
use crate::stream::Event;

fn event(gpu: &Gpu) -> &'static Event {
    let event = output(|event| unsafe { cuEventCreate(event, 0) });
    ok(unsafe { cuEventRecord(event, gpu.stream) });
    event
}

#[test]
fn another_stream_sees_a_write_only_after_an_event() {
    let (writer, reader) = (Gpu::new(), Gpu::new());
    let address = writer.allocate(1);
    ok(writer.fill(address, 0, 1));
    let written = event(&writer);
    ok(writer.fill(address, 1, 1));
    assert_eq!(reader.read(address, 1), [POISON]);
    ok(unsafe { cuStreamWaitEvent(reader.stream, written, 0) });
    assert_eq!(reader.read(address, 1), [0]);
}

#[test]
fn page_locked_memory_is_read_late_and_pageable_memory_at_once() {
    let gpu = Gpu::new();
    let address = gpu.allocate(2);
    let locked = output(|locked| unsafe { cuMemHostAlloc(locked, 8, 0) }) as *mut u64;
    let mut pageable = 0;
    for (to, from) in [(address, locked), (address + 8, &raw mut pageable)] {
        unsafe {
            *from = 1;
            ok(cuMemcpyHtoDAsync_v2(to, from.cast(), 8, gpu.stream));
            *from = 2;
        }
    }
    assert_eq!(gpu.read(address, 2), [2, 1]);
    ok(unsafe { cuMemFreeHost(locked as usize) });
}

#[test]
fn polling_an_event_finishes_its_work() {
    let gpu = Gpu::new();
    let (address, start) = (gpu.allocate(1), event(&gpu));
    (0..3).for_each(|byte| ok(gpu.fill(address, byte, 1)));
    let end = event(&gpu);
    let elapsed = |time| unsafe { cuEventElapsedTime(time, start, end) };
    let not_ready = Error::NotReady as c_int;
    assert_eq!(elapsed(&mut 0.0), not_ready);
    let answers = [(); 4].map(|()| unsafe { cuEventQuery(end) });
    assert_eq!(answers, [not_ready, not_ready, not_ready, 0]);
    assert!(output(|time| unsafe { cuEventElapsedTime(time, start, end) }) > 0.0);
}

#[test]
fn calls_that_break_a_rule_are_refused() {
    let gpu = Gpu::new();
    let (address, other) = (gpu.allocate(4), gpu.allocate(8));
    let copy = |to, from, bytes| unsafe { cuMemcpyDtoDAsync_v2(to, from, bytes, gpu.stream) };
    ok(copy(other, address, 32));
    ok(gpu.free(other));
    for status in [
        gpu.fill(address + 8, 0, 4),
        copy(address, address + 8, 16),
        copy(address, other, 8),
        gpu.free(other),
    ] {
        assert_eq!(status, Error::InvalidValue as c_int);
    }
    assert_eq!(
        unsafe { cuStreamSynchronize(ptr::null()) },
        Error::InvalidHandle as c_int
    );
    ok(unsafe { cuCtxSetCurrent(None) });
    assert_eq!(gpu.synchronize(), Error::InvalidContext as c_int);
}
