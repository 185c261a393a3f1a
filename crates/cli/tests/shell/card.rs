//! When the shell starts the card.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use super::Shell;

/// Its rows fill the pipe, and so hold the shell where it is.
const MANY_ROWS: &str = "SELECT * FROM range(1000000)";
const LARGE: &str = "CREATE EXTERNAL TABLE t (a INT) STORED AS CSV LOCATION 'large.csv'";
const SMALL: &str = "CREATE EXTERNAL TABLE t (a INT) STORED AS CSV LOCATION 'small.csv'";

/// A shell that is printing [`MANY_ROWS`].
struct Held(Child);

impl Held {
    fn new(arguments: &[&str]) -> Self {
        let shell = Shell::new();
        shell.write("small.csv", "a\n1\n");
        let large = File::create(shell.0.path().join("large.csv")).unwrap();
        large.set_len(64 << 20).unwrap();
        let mut command = shell.command(&[&["--format", "csv"], arguments].concat());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        writeln!(child.stdin.as_ref().unwrap(), "{MANY_ROWS};").unwrap();
        let screen = child.stdout.as_mut().unwrap();
        screen.read_exact(&mut [0; 10_000]).unwrap();
        Self(child)
    }

    fn has_driver(&self) -> bool {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.0.id())).unwrap();
        maps.contains("libcuda.so") || maps.contains("cuda_emulator.so")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn it_starts_at_a_prompt_and_for_queries_after_a_large_table() {
    for arguments in [&[][..], &["-c", LARGE, MANY_ROWS, MANY_ROWS]] {
        let shell = Held::new(arguments);
        let has_started = |_| {
            thread::sleep(Duration::from_millis(10));
            shell.has_driver()
        };
        assert!((0..30_000).any(has_started), "{arguments:?}");
    }
}

#[test]
fn it_is_left_alone_for_work_that_has_no_use_for_it() {
    for arguments in [
        &["--cuda-mode", "off"][..],
        &["--cuda-mode", "off", "-c", LARGE, MANY_ROWS, MANY_ROWS],
        &["-c", SMALL, MANY_ROWS, MANY_ROWS],
        &["-c", LARGE, MANY_ROWS],
    ] {
        assert!(!Held::new(arguments).has_driver(), "{arguments:?}");
    }
}
