//! What a terminal shows while work goes on.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::FromRawFd;
use std::process::Command;
use std::ptr;

use super::{Shell, assert_has, outcome};

/// Gives `command` a terminal as its standard error. The first file reads that, and the second writes to it.
fn on_terminal(command: &mut Command) -> (File, File) {
    let (mut near, mut far) = (0, 0);
    // SAFETY: the call writes two new descriptors, each of which one file then owns.
    let (screen, terminal) = unsafe {
        let status = libc::openpty(
            &mut near,
            &mut far,
            ptr::null_mut(),
            ptr::null(),
            ptr::null(),
        );
        assert_eq!(status, 0);
        (File::from_raw_fd(near), File::from_raw_fd(far))
    };
    command.env("TERM", "xterm").env_remove("NO_COLOR");
    command.stderr(terminal.try_clone().unwrap());
    (screen, terminal)
}

/// The first line on the terminal of a shell that has run `statements`.
fn shown(statements: &[&str]) -> String {
    let shell = Shell::new();
    let mut command = shell.command(&[&["-q", "-c"], statements].concat());
    let (screen, terminal) = on_terminal(&mut command);
    assert!(outcome(&mut command).is_ok);
    writeln!(&terminal, "the end").unwrap();
    BufReader::new(screen).lines().next().unwrap().unwrap()
}

#[test]
fn a_pin_shows_its_rows() {
    let table = "CREATE TABLE trips AS SELECT * FROM range(100000)";
    assert_has(
        &shown(&[table, "SELECT * FROM cuda_pin('trips')"]),
        "Pinning trips: ",
    );
}

#[test]
fn a_short_query_shows_nothing() {
    assert_eq!(shown(&["SELECT 1"]), "the end");
}

#[test]
fn a_long_query_shows_its_rows() {
    let shell = Shell::new();
    let endless = "SELECT max(value) FROM range(1000000000000000)";
    let mut command = shell.command(&["-q", "--cuda-mode", "off", "-c", endless]);
    let (mut screen, terminal) = on_terminal(&mut command);
    let mut child = command.spawn().unwrap();
    // If the shell ends, so does the read.
    drop((command, terminal));
    let mut start = [0; 60];
    let read = screen.read_exact(&mut start);
    child.kill().unwrap();
    child.wait().unwrap();
    read.unwrap();
    let start = String::from_utf8_lossy(&start);
    assert_has(&start, " rows read, ");
    assert!(!start.contains("Running: 0 "), "{start}");
}
