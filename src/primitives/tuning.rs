//! Reads `kernels/common/tuning.cuh` at build time, so that host and device share each number.

/// The value of `constexpr int NAME`. Use it in a `const`, where a wrong name fails the build.
pub(crate) const fn tuned(name: &str) -> usize {
    let text = include_bytes!("../../kernels/common/tuning.cuh");
    let name = name.as_bytes();
    let mut start = 1;
    loop {
        let mut at = start;
        while at - start < name.len() && text[at] == name[at - start] {
            at += 1;
        }
        if at - start == name.len() && text[start - 1] == b' ' && text[at + 1] == b'=' {
            let mut value = 0;
            at += " = ".len();
            while text[at] != b';' {
                value = value * 10 + (text[at] - b'0') as usize;
                at += 1;
            }
            return value;
        }
        start += 1;
    }
}
