//! What kernels can do.

use super::*;
use crate::status::Error;

/// Checks that each expression gives its value, in one thread.
fn check_values(cases: &[(&str, u64)]) {
    let lines = cases
        .iter()
        .map(|(expression, _)| format!("*out++ = {expression};\n"));
    let values = run(&lines.collect::<String>(), [1, 1, 0], cases.len());
    for ((expression, expected), value) in cases.iter().zip(values) {
        assert_eq!(value, *expected, "{expression}");
    }
}

#[test]
fn bit_operations_give_what_cuda_documents() {
    check_values(&[
        ("__popc(-1) + __popcll(-1)", 96),
        ("__clz(0) + __clzll(0)", 96),
        ("__clz(1) * 100 + __clzll(1)", 3163),
        ("__ffs(0) + __ffs(8) + __ffsll(1ll << 40)", 45),
        ("__brev(6)", 0x6000_0000),
        ("__brevll(1)", 1 << 63),
        ("__umulhi(0x80000000, 6)", 3),
        ("__umul64hi(~0ull, ~0ull)", u64::MAX - 1),
        ("__mul64hi(-1, 5)", u64::MAX),
        ("__byte_perm(0x33221100, 0x77665544, 0x0527)", 0x0055_2277),
        ("__funnelshift_l(0xab000000, 0xcd, 40)", 0xcdab),
        ("__funnelshift_r(0xab00, 0xcd, 8)", 0xcd00_00ab),
        ("__funnelshift_rc(1, 2, 40)", 2),
        ("make_uint4(1, 2, 3, 4).w + alignof(ulonglong2)", 20),
    ]);
}

#[test]
fn floats_convert_and_round_as_on_a_card() {
    check_values(&[
        ("__double_as_longlong(1.0)", 1f64.to_bits()),
        ("__float_as_uint(__int_as_float(7))", 7),
        (
            "__double2ll_rn(2.5) + __double2ll_ru(0.1) + __float2int_rd(4.9f)",
            7,
        ),
        ("__double2ll_rz(1e300)", i64::MAX as u64),
        ("__double2ull_rz(-3.0)", 0),
        (
            "__double_as_longlong(__ull2double_rn(~0ull))",
            2f64.powi(64).to_bits(),
        ),
        (
            "sqrt(81.0 + t) + round(2.5 + t) + fmodf(7 + t, 4) + ldexp(1.0 + t, 4)",
            31,
        ),
        ("sizeof(floor(1.0f)) + sizeof(fma(1.0, 2.0, 3.0))", 12),
        ("isnan(sqrt(t - 1.0)) + isinf(-1.0 / t)", 2),
        ("min(3, 4) + max(1.0, 2.0) + abs(-5)", 10),
    ]);
}

#[test]
fn lanes_exchange_values() {
    let body = "out += 8 * t;
        out[0] = __shfl_sync(~0u, t, 35);
        out[1] = __shfl_up_sync(~0u, t, 2);
        out[2] = __shfl_down_sync(~0u, t + 0.5, 3, 8) * 2;
        out[3] = __shfl_xor_sync(~0u, (u64)t << 40, 1);
        out[4] = __ballot_sync(~0u, t % 2);
        out[5] = __match_any_sync(~0u, t / 4);
        out[6] = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40);
        if (t % 4 == 0) out[7] = __ballot_sync(__activemask(), 1);";
    for (t, values) in (0..).zip(run(body, [1, 64, 0], 8 * 64).chunks(8)) {
        let lane = t % 32;
        let expected = [
            t - lane + 3,
            if lane >= 2 { t - 2 } else { t },
            2 * if t % 8 < 5 { t + 3 } else { t } + 1,
            (t ^ 1) << 40,
            0xaaaa_aaaa,
            0xf << (lane / 4 * 4),
            if t < 32 { 2 } else { 1 },
            if t % 4 == 0 { 0x1111_1111 } else { 0 },
        ];
        assert_eq!(values, expected, "thread {t}");
    }
}

#[test]
fn threads_that_have_exited_are_not_waited_for() {
    let body = "if (t >= 1000) return;
        __syncwarp();
        int count = __syncthreads_count(t % 2), all = __syncthreads_and(1);
        int any = __syncthreads_or(t == 7), not_all = __syncthreads_and(t != 7);
        if (t == 999) out[0] = count, out[1] = all, out[2] = any, out[3] = not_all;";
    assert_eq!(run(body, [1, 1024, 0], 4), [500, 1, 1, 0]);
}

#[test]
fn each_block_has_its_own_poisoned_shared_memory() {
    let body = "__shared__ u64 fixed[64];
        extern __shared__ u64 dynamic[];
        out += 4 * blockIdx.x;
        if (t == 0) out[0] = fixed[9], out[1] = dynamic[9];
        __syncthreads();
        fixed[t] = blockIdx.x, dynamic[t] = t * blockIdx.x;
        __syncthreads();
        if (t == 0) out[2] = fixed[63], out[3] = dynamic[63];";
    for (block, values) in (0..).zip(run(body, [20, 64, 512], 80).chunks(4)) {
        assert_eq!(values, [POISON, POISON, block, 63 * block]);
    }
}

#[test]
fn a_block_can_wait_for_a_later_one() {
    let body = "if (blockIdx.x < 2) while (!((volatile u64*)out)[blockIdx.x + 1]) __nanosleep(20);
        out[blockIdx.x] = out[blockIdx.x + 1] + 1;";
    assert_eq!(run(body, [3, 1, 0], 4), [3, 2, 1, 0]);
}

#[test]
fn threads_are_preempted_between_a_claim_and_its_publication() {
    let body = "u64* slot = out + 2 + 2 * t;
        if (atomicCAS(slot, 0, 1) == 0) slot[1] = 1;
        else if (*(volatile u64*)(slot + 1) == 0) atomicAdd(out, 1);
        atomicAdd((double*)out + 1, 0.5);";
    let [first, again] = [(); 2].map(|()| run(body, [6, 512, 0], 1026));
    assert!(
        first[0] > 0,
        "no thread saw a slot that was claimed and still empty"
    );
    assert_eq!(f64::from_bits(first[1]), 1536.0);
    assert_eq!(first, again, "the same seed gives the same schedule");
}

#[test]
fn host_threads_share_a_kernel_and_its_atomics() {
    let gpu = Gpu::new();
    let kernel = gpu.kernel("__syncthreads(); atomicAdd(out, 1);");
    let total = gpu.allocate(1);
    ok(gpu.fill(total, 0, 1));
    ok(gpu.synchronize());
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let gpu = Gpu::new();
                ok(gpu.launch(kernel, [100, 256, 0], &[&[total]]));
                ok(gpu.synchronize());
            });
        }
    });
    assert_eq!(gpu.read(total, 1), [8 * 100 * 256]);
}

#[test]
fn a_kernel_from_a_macro_takes_a_large_struct_within_its_bounds() {
    let source = r#"struct Words { u64 at[500]; };
        #define KERNEL(name) extern "C" __global__ void __launch_bounds__((32 << 1), 2) name##_last
        KERNEL(take)(const __grid_constant__ Words words, u64* out) { *out = words.at[499]; }
        #if 0
        extern "C" __global__ void absent() {}
        #endif"#;
    let gpu = Gpu::new();
    let (kernel, out) = (gpu.load(source, c"take_last"), gpu.allocate(1));
    let mut words: Vec<usize> = (0..500).collect();
    assert_eq!(
        gpu.launch(kernel, [1, 65, 0], &[&words, &[out]]),
        Error::InvalidValue as c_int
    );
    ok(gpu.launch(kernel, [1, 64, 0], &[&words, &[out]]));
    words.fill(0);
    assert_eq!(gpu.read(out, 1), [499]);
    assert!(
        compile(&source.replace("500", "512"))
            .unwrap_err()
            .contains("4096 bytes")
    );
}

#[test]
fn a_launch_keeps_to_the_limits_of_the_card() {
    let gpu = Gpu::new();
    let kernel = gpu.kernel("");
    let launch = |shape| gpu.launch(kernel, shape, &[&[0]]);
    for shape in [[0, 1, 0], [1, 0, 0], [1, 1025, 0], [1, 1, (48 << 10) + 1]] {
        assert_eq!(launch(shape), Error::InvalidValue as c_int, "{shape:?}");
    }
    assert_ne!(unsafe { cuFuncSetAttribute(kernel, 8, (64 << 10) + 1) }, 0);
    ok(unsafe { cuFuncSetAttribute(kernel, 8, 64 << 10) });
    ok(launch([1, 1024, 64 << 10]));
    ok(gpu.synchronize());
}

#[test]
fn a_kernel_is_charged_for_the_static_shared_memory_that_it_can_reach() {
    let source = r#"template <int N> __device__ u64* scratch() { __shared__ u64 s[N]; return s; }
        extern "C" __global__ void a(u64** out) { *out = scratch<1000>(); }
        extern "C" __global__ void b(u64** out) {
            __shared__ u64 own[7];
            out[0] = own, out[1] = scratch<2000>(), out[2] = scratch<1000>();
        }"#;
    let gpu = Gpu::new();
    for (name, bytes) in [(c"a", 8000), (c"b", 24056)] {
        let kernel = gpu.load(source, name);
        assert_ne!(
            gpu.launch(kernel, [1, 1, (48 << 10) - bytes + 1], &[&[0]]),
            0
        );
        let allow = |dynamic: u32| unsafe { cuFuncSetAttribute(kernel, 8, dynamic as c_int) };
        assert_ne!(allow((64 << 10) - bytes + 1), 0);
        ok(allow((64 << 10) - bytes));
    }
}

#[test]
fn a_compile_error_names_its_line() {
    let log = compile("\nvoid f(long long* p) { atomicAdd(p, 1); }").unwrap_err();
    assert!(
        log.contains("program.cu:3") && log.contains("CUDA lacks this atomicAdd"),
        "{log}"
    );
}
