//! Builds a program as a shared object, with the host's C++ compiler.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, io, thread};

use crate::footprint::static_shared_table;
use crate::image::{File, Source};
use crate::translate::translate;

const PRELUDE: &str = concat!(
    include_str!("../prelude/runtime.h"),
    include_str!("../prelude/threads.h"),
    include_str!("../prelude/numbers.h"),
);

const PREPROCESS: &str = "-E -std=c++17 -nostdinc -I. -include emulator.h \
    -D__CUDA_ARCH__=750 -x c++ program.cu";

/// Tests spend far longer compiling kernels than running them, so this optimises little.
const COMPILE: &str = "-std=c++17 -Og -w -fPIC -fwhole-program -fno-gnu-unique -fno-builtin \
    -fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-asynchronous-unwind-tables \
    -fno-stack-protector -fno-strict-aliasing -fwrapv -fsigned-char -ffp-contract=off \
    -fno-math-errno -fmax-errors=5 -fno-section-anchors -S program.ii -o -";

const LINK: &str = "-shared -nostdlib -Wl,-Bsymbolic,-z,norelro program.s -o program.so -lgcc \
    -l:libm.so.6";

/// How often a compile asks whether it is cancelled.
const PAUSE: Duration = Duration::from_millis(2);

/// A number that changes with anything that shapes a compiled program.
pub fn fingerprint() -> i32 {
    let mut hasher = DefaultHasher::new();
    [
        PRELUDE,
        include_str!("compiler.rs"),
        include_str!("footprint.rs"),
        include_str!("image.rs"),
        include_str!("instance.rs"),
        include_str!("translate.rs"),
    ]
    .hash(&mut hasher);
    (hasher.finish() >> 33) as i32
}

/// The shared object, or an error that holds the compiler's messages.
pub fn compile(source: &Source, is_cancelled: impl Fn() -> bool) -> io::Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    source.write_to(folder)?;
    File::new("emulator.h", PRELUDE).write_to(folder)?;
    let run = |arguments: &str| {
        let [output, log] = ["output", "log"].map(|name| folder.join(name));
        let mut child = Command::new("g++")
            .args(arguments.split_whitespace())
            .current_dir(folder)
            .stdout(fs::File::create(&output)?)
            .stderr(fs::File::create(&log)?)
            .env("TMPDIR", folder)
            .process_group(0)
            .spawn()
            .map_err(|error| io::Error::other(format!("the emulator cannot run g++: {error}")))?;
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if is_cancelled() => {
                    // SAFETY: the group is that of a child that has not been waited for.
                    unsafe { libc::killpg(child.id() as i32, libc::SIGKILL) };
                    break child.wait()?;
                }
                None => thread::sleep(PAUSE),
            }
        };
        let text = |file| fs::read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        match status.success() {
            true => text(output),
            false => Err(io::Error::other(text(log)?)),
        }
    };
    let preprocessed = run(PREPROCESS)?;
    fs::write(folder.join("program.ii"), translate(&preprocessed))?;
    let assembly = run(COMPILE)?;
    fs::write(
        folder.join("program.s"),
        static_shared_table(&assembly) + &assembly,
    )?;
    run(LINK)?;
    fs::read(folder.join("program.so"))
}
