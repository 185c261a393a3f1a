//! Settings, and faults that end the process or lose the context. Each needs a process of its own.

use std::process::Command;
use std::{env, fs, thread};

use super::*;
use crate::status::Error;

/// Runs the calling test again, in a process with the given settings, where it runs `body`. That
/// must abort with the message `abort`, or else succeed.
fn isolated(settings: &[(&str, &str)], abort: Option<&str>, body: impl FnOnce()) {
    const MARKER: &str = "EMULATOR_TEST_IS_ISOLATED";
    if env::var_os(MARKER).is_some() {
        body();
        std::process::exit(42);
    }
    let outcome = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env(MARKER, "1")
        .envs(
            settings
                .iter()
                .map(|(name, value)| (format!("CUDA_EMULATOR_{name}"), value)),
        )
        .output()
        .unwrap();
    let messages = String::from_utf8_lossy(&outcome.stderr);
    assert_eq!(
        outcome.status.code(),
        abort.is_none().then_some(42),
        "{messages}"
    );
    assert!(messages.contains(abort.unwrap_or_default()), "{messages}");
}

fn aborts(body: &str, message: &str) {
    isolated(&[], Some(message), || drop(run(body, [1, 64, 64], 4)));
}

#[test]
fn a_deadlock_is_reported() {
    aborts(
        "if (t == 3) __syncthreads(); else __syncwarp();",
        "kernel `k` is deadlocked",
    );
}

#[test]
fn a_bare_spin_is_reported() {
    isolated(
        &[("TIMEOUT", "1")],
        Some("no thread of kernel `k` has finished"),
        || {
            run("while (!*(volatile u64*)out) {}", [1, 1, 0], 1);
        },
    );
}

#[test]
fn a_mask_must_hold_its_own_lane() {
    aborts("__syncwarp(1);", "whose mask 0x1 leaves it out");
}

#[test]
fn a_write_past_a_buffer_is_reported() {
    aborts("out[4] = t;", "32 bytes was written past its end");
}

#[test]
fn a_write_past_shared_memory_is_reported() {
    aborts(
        "extern __shared__ u64 s[]; s[8] = t;",
        "past the end of its dynamic shared memory",
    );
}

#[test]
fn a_bad_address_is_reported() {
    aborts("*(u64*)out[0] = t;", "kernel `k` used a bad address");
}

#[test]
fn a_misaligned_address_is_reported() {
    aborts(
        "atomicAdd((u64*)((char*)out + 4), t);",
        "kernel `k` used a misaligned address",
    );
}

#[test]
fn a_free_that_overtakes_another_stream_is_reported() {
    isolated(&[], Some("was freed before a copy or fill"), || {
        let (owner, user) = (Gpu::new(), Gpu::new());
        let address = owner.allocate(1);
        ok(user.fill(address, 0, 1));
        ok(owner.free(address));
        user.synchronize();
    });
}

#[test]
fn a_trap_loses_the_context() {
    isolated(&[], None, || {
        let gpu = Gpu::new();
        let kernel = gpu.kernel("__syncthreads(); if (t == 5) __trap();");
        ok(gpu.launch(kernel, [9, 64, 0], &[&[0]]));
        assert_eq!(gpu.synchronize(), Error::LaunchFailed as c_int);
        assert_eq!(gpu.try_allocate(1, &mut 0), Error::LaunchFailed as c_int);
    });
}

#[test]
fn only_the_chosen_calls_fail() {
    isolated(
        &[("FAIL", "alloc:2,copy:1,compile:1,launch:3,trap:3")],
        None,
        || {
            let (gpu, mut at) = (Gpu::new(), 0);
            assert_eq!([(); 3].map(|()| gpu.try_allocate(2, &mut at)), [0, 2, 0]);
            let copy = |()| unsafe { cuMemcpyDtoDAsync_v2(at, at + 8, 8, gpu.stream) };
            assert_eq!([(); 2].map(copy), [1, 0]);
            assert!(compile("").is_err());
            let kernel = gpu.kernel("");
            let launch = |()| gpu.launch(kernel, [1, 1, 0], &[&[at]]) + gpu.synchronize();
            assert_eq!([(); 4].map(launch), [0, 0, 701, 719]);
        },
    );
}

#[test]
fn the_cards_follow_the_settings() {
    isolated(
        &[("MEMORY", "80"), ("CAPABILITY", "6.1"), ("DEVICES", "2")],
        None,
        || {
            let gpu = Gpu::new();
            assert_eq!(output(|count| unsafe { cuDeviceGetCount(count) }), 2);
            let attribute =
                |which| output(|value| unsafe { cuDeviceGetAttribute(value, which, 1) });
            assert_eq!([75, 76].map(attribute), [6, 1]);
            let all = gpu.allocate(10);
            assert_eq!(gpu.try_allocate(1, &mut 0), Error::OutOfMemory as c_int);
            ok(gpu.free(all));
            gpu.allocate(10);
        },
    );
}

#[test]
fn there_may_be_no_card() {
    isolated(&[("DEVICES", "0")], None, || {
        assert_eq!(unsafe { cuInit(0) }, Error::NoDevice as c_int);
    });
}

#[test]
fn a_bad_setting_is_named() {
    isolated(
        &[("FAIL", "alloc")],
        Some("CUDA_EMULATOR_FAIL cannot be"),
        || {
            Gpu::new();
        },
    );
}

#[test]
fn each_loaded_program_is_recorded_once() {
    let folder = tempfile::tempdir().unwrap();
    isolated(
        &[("SOURCES", folder.path().to_str().unwrap())],
        None,
        || {
            Gpu::new().kernel("*out = 12345;");
            Gpu::new().kernel("*out = 12345;");
            fs::remove_dir(folder.path()).unwrap();
        },
    );
    let programs: Vec<_> = fs::read_dir(folder.path()).unwrap().flatten().collect();
    assert_eq!(programs.len(), 1);
    let read = |name| fs::read_to_string(programs[0].path().join(name)).unwrap();
    assert!(read("program.cu").contains("12345"));
    assert_eq!(read("options"), "--std=c++17\n-default-device");
}
