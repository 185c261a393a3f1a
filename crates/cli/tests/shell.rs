//! Runs the shell as a user does. It needs a GPU, or the emulator.

#[path = "shell/card.rs"]
mod card;
#[path = "shell/files.rs"]
mod files;
#[path = "shell/progress.rs"]
mod progress;
#[path = "shell/saved.rs"]
mod saved;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use tempfile::TempDir;

const STRICT: &str = "SET cuda.mode = 'strict'";
const SUMS: &str = "SELECT value % 3 AS k, sum(value) AS s FROM range(10) GROUP BY k ORDER BY k";
const SUMS_AS_CSV: &str = "k,s\n0,18\n1,12\n2,15\n";

/// A folder to work in, which is also the home.
struct Shell(TempDir);

struct Outcome {
    is_ok: bool,
    out: String,
    errors: String,
}

impl Shell {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env::var_os("CARGO_BIN_EXE_datafusion-cuda").unwrap());
        command.args(arguments).current_dir(&self.0);
        // All tests share their kernels, whatever their home.
        let kernels = concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels");
        let kernels = env::var_os("DATAFUSION_CUDA_CACHE").unwrap_or(kernels.into());
        command
            .env("DATAFUSION_CUDA_CACHE", kernels)
            .env("HOME", self.0.path())
            .env("NO_PROXY", "127.0.0.1");
        command
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        outcome(&mut self.command(arguments))
    }

    /// What a run that must succeed prints, as CSV.
    fn csv(&self, arguments: &[&str]) -> String {
        let run = self.run(&[&["-q", "--format", "csv"], arguments].concat());
        assert!(run.is_ok && run.errors.is_empty(), "{}", run.errors);
        run.out
    }

    /// What a run that must fail says.
    fn failure(&self, arguments: &[&str]) -> String {
        let run = self.run(arguments);
        assert!(
            !run.is_ok && !run.errors.contains("panicked"),
            "{}",
            run.errors
        );
        run.errors
    }
}

fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    Outcome {
        is_ok: output.status.success(),
        out: String::from_utf8(output.stdout).unwrap(),
        errors: String::from_utf8(output.stderr).unwrap(),
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

#[test]
fn a_query_runs_on_the_device() {
    let shell = Shell::new();
    assert_eq!(shell.csv(&["-c", STRICT, SUMS]), SUMS_AS_CSV);
    let plan = shell.csv(&["-c", STRICT, &format!("EXPLAIN ANALYZE {SUMS}")]);
    assert_has(&plan, "CudaAggregateExec");
    assert_has(&plan, "kernel_launches=");
    assert!(!plan.contains("kernel_launches=0"), "{plan}");
}

#[test]
fn settings_come_from_the_environment() {
    let shell = Shell::new();
    let run = |limit: &str, sql: &str| {
        let mut command = shell.command(&["-q", "--format", "csv", "-c", sql]);
        outcome(
            command
                .env("DATAFUSION_CUDA_MODE", "strict")
                .env("DATAFUSION_CUDA_MEMORY_LIMIT", limit),
        )
    };
    assert_has(&run("1G", "SHOW cuda.mode").out, "strict");
    let share = "SELECT round(100.0 * free_bytes / total_bytes) AS share FROM cuda_device()";
    assert_eq!(run("5%", share).out, "share\n5.0\n");
    let refused = run("lots", "SELECT 1");
    assert!(!refused.is_ok);
    assert_has(&refused.errors, "DATAFUSION_CUDA_MEMORY_LIMIT");
}

#[test]
fn the_doctor_names_the_device() {
    let shell = Shell::new();
    let doctor = shell.run(&["--doctor"]);
    assert!(doctor.is_ok, "{}", doctor.out);
    for subject in ["Driver", "NVRTC", "GPU 0", "Kernel cache", "Trial on GPU 0"] {
        assert_has(&doctor.out, &format!("ok      {subject}: "));
    }
    let (_, card) = doctor.out.split_once("GPU 0: ").unwrap();
    let name = card.split(',').next().unwrap();
    assert_has(&shell.csv(&["-c", "SELECT name FROM cuda_device()"]), name);
}

#[test]
fn the_doctor_says_what_to_fix_and_queries_still_run() {
    let shell = Shell::new();
    shell.write("file", "");
    let broken = |arguments: &[&str]| {
        let mut command = shell.command(arguments);
        command.env("DATAFUSION_CUDA_NVRTC", "./nowhere.so");
        outcome(command.env("DATAFUSION_CUDA_CACHE", "file/cache"))
    };
    let doctor = broken(&["--doctor"]);
    assert!(!doctor.is_ok);
    assert_has(&doctor.out, "FAILED  NVRTC: DATAFUSION_CUDA_NVRTC names");
    assert_has(&doctor.out, "Set DATAFUSION_CUDA_CACHE to a folder");
    assert_has(&doctor.out, "ok      GPU 0: ");
    assert_has(&doctor.out, "FAILED  Trial on GPU 0: no usable GPU: ");
    let query = broken(&["--format", "csv", "-c", SUMS]);
    assert!(query.is_ok, "{}", query.errors);
    assert_has(&query.out, "on the CPU");
    assert_has(&query.out, SUMS_AS_CSV);
}

#[test]
fn the_time_says_where_a_query_ran() {
    let shell = Shell::new();
    let places = |arguments: &[&str]| {
        let out = shell.run(arguments).out;
        let ends = out.lines().filter(|line| line.starts_with("Elapsed "));
        Vec::from_iter(ends.map(|line| line.split("Ran on the ").last().unwrap().to_owned()))
    };
    assert_eq!(
        places(&["--cuda-mode", "always", "-c", SUMS, "SELECT 1"]),
        ["GPU.", "CPU."]
    );
    assert_eq!(places(&["--cuda-mode", "off", "-c", SUMS]), ["CPU."]);
    let by_list =
        "SELECT [k], count(*) FROM (SELECT DISTINCT value % 3 AS k FROM range(10)) GROUP BY 1";
    let table = format!("CREATE TABLE t AS {SUMS}");
    let statements = [
        &table,
        by_list,
        "SELECT * FROM cuda_pin('t')",
        "RESET cuda.mode",
        SUMS,
    ];
    let found = places(&[&["--cuda-mode", "always", "-c"], &statements[..]].concat());
    assert_eq!(found[1], "GPU and the CPU.");
    assert_eq!(
        [&found[0], &found[2], &found[3], &found[4]],
        ["GPU.", "GPU.", "CPU.", "CPU."]
    );
    assert_has(
        &shell.failure(&["--cuda-mode", "fast", "-c", SUMS]),
        "always",
    );
}

#[test]
fn a_setting_is_reset() {
    let shown = Shell::new().csv(&["-c", STRICT, "RESET cuda.mode", "SHOW cuda.mode"]);
    assert_has(&shown, "cuda.mode,auto");
}

/// On one core, `auto` would run the query on the GPU.
const LARGE_TABLE: &str = "CREATE TABLE t AS SELECT value FROM range(2100000)";
const LARGE_QUERY: &str =
    "SELECT count(value) AS n FROM t GROUP BY value % 3 HAVING min(value) = 0";

#[test]
fn a_query_does_not_wait_for_the_fixed_kernels_to_compile() {
    let shell = Shell::new();
    let mut command = shell.command(&["-c", LARGE_TABLE, LARGE_QUERY, LARGE_QUERY]);
    command.env("DATAFUSION_EXECUTION_TARGET_PARTITIONS", "1");
    let run = outcome(command.env("DATAFUSION_CUDA_CACHE", "cache"));
    assert!(run.is_ok, "{}", run.errors);
    assert_eq!(run.out.matches("Ran on the CPU").count(), 3, "{}", run.out);
}

#[test]
fn a_large_query_runs_on_the_cpu_if_no_card_opens() {
    let (shell, explain) = (
        Shell::new(),
        format!("SELECT runs_on FROM cuda_explain('{LARGE_QUERY}')"),
    );
    let mut command = shell.command(&[
        "-q",
        "--format",
        "csv",
        "-c",
        LARGE_TABLE,
        LARGE_QUERY,
        LARGE_QUERY,
        &explain,
    ]);
    command.env("DATAFUSION_EXECUTION_TARGET_PARTITIONS", "1");
    let run = outcome(
        command
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("CUDA_EMULATOR_DEVICES", "0"),
    );
    assert_eq!(
        run.out, "n\n700000\nn\n700000\nruns_on\ncpu\n",
        "{}",
        run.errors
    );
    assert_has(&run.errors, "queries run on the CPU");
}

#[test]
fn formats_and_maxrows() {
    let shell = Shell::new();
    let json = shell.run(&["-q", "--format", "json", "-c", "SELECT 1 AS a"]);
    assert_eq!(json.out, "[{\"a\":1}]\n");
    let table = shell.run(&["--maxrows", "2", "-c", "SELECT * FROM range(100, 110)"]);
    assert_has(&table.out, "| 101 ");
    assert!(!table.out.contains("102"), "{}", table.out);
    assert_has(&shell.run(&["-c", "SELECT NULL AS a"]).out, "| NULL |");
}

#[test]
fn files_are_written_read_and_pinned() {
    let shell = Shell::new();
    for file in ["t.parquet", "t.csv", "t.json"] {
        shell.csv(&["-c", &format!("COPY (SELECT * FROM range(10)) TO '{file}'")]);
        let sums = SUMS.replace("range(10)", &format!("'{file}'"));
        assert_eq!(shell.csv(&["-c", STRICT, &sums]), SUMS_AS_CSV);
        let pin = format!("SELECT rows FROM cuda_pin('{file}')");
        let pinned = shell.csv(&["-c", STRICT, &pin, &sums, &format!("EXPLAIN {sums}")]);
        assert_has(&pinned, &format!("rows\n10\n{SUMS_AS_CSV}"));
        assert_has(&pinned, "CudaScanExec");
    }
}

#[test]
fn a_file_comes_from_an_object_store() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("'http://{}/t.csv'", server.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in server.incoming().map(Result::unwrap) {
            let request = BufReader::new(&client).lines().map(Result::unwrap);
            let request = Vec::from_iter(request.take_while(|line| !line.is_empty()));
            let file = "value\n0\n1\n2\n3\n4\n5\n6\n7\n8\n9\n";
            let body = if request[0].starts_with("HEAD") {
                ""
            } else {
                file
            };
            let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length";
            write!(client, "{head}: {}\r\n\r\n{body}", file.len()).unwrap();
        }
    });
    let sums = SUMS.replace("range(10)", &url);
    assert_eq!(Shell::new().csv(&["-c", STRICT, &sums]), SUMS_AS_CSV);
}

#[test]
fn a_script_runs_however_it_was_saved() {
    let shell = Shell::new();
    let clean = format!(
        "{STRICT}; -- why;\n/* a comment;\n*/ SELECT length('a;\n-- b') AS n; /* and;\nmore */\n{SUMS}"
    );
    for script in [
        clean.clone(),
        format!("\u{feff}{};\r\n\r\n-- the end", clean.replace('\n', "\r\n")),
        format!("#!/usr/bin/env -S datafusion-cuda -f\n{clean};\n"),
    ] {
        shell.write("script.sql", script);
        assert_eq!(
            shell.csv(&["-f", "script.sql"]),
            format!("n\n7\n{SUMS_AS_CSV}")
        );
    }
    shell.write("script.sql", "");
    assert_eq!(shell.csv(&["-f", "script.sql"]), "");
}

#[test]
fn a_failure_ends_the_run_and_names_its_cause() {
    let shell = Shell::new();
    assert_has(&shell.failure(&["-c", "SELECT * FROM absent"]), "absent");
    assert_has(
        &shell.failure(&["-c", "SET cuda.mode = 'fast'"]),
        "auto, always",
    );
    assert_has(&shell.failure(&["-m", "lots", "-c", "SELECT 1"]), "lots");
    assert_has(
        &shell.failure(&["-p", "absent", "-c", "SELECT 1"]),
        "absent: No such",
    );
    assert_has(
        &shell.failure(&["-f", "absent.sql"]),
        "absent.sql: No such file",
    );
    shell.write("wide.sql", b"\xff\xfeS\0E\0L\0");
    assert_has(&shell.failure(&["-f", "wide.sql"]), "UTF-8");
    for bad in ["SELECT 1 / 0;", "SELEC 1;", "SELECT 'open;"] {
        shell.write("bad.sql", format!("SELECT 111;\n\n{bad}\nSELECT 222;\n"));
        let run = shell.run(&["-q", "-f", "bad.sql"]);
        assert!(!run.is_ok && run.out.contains("111") && !run.out.contains("222"));
        assert_has(&run.errors, "bad.sql, from line 3: ");
    }
}

#[test]
fn the_memory_limit_holds() {
    let sort = "SELECT * FROM range(1000000) ORDER BY value % 1000, value";
    let errors = Shell::new().failure(&["-m", "100k", "-d", "0", "-c", sort]);
    assert_has(&errors, "100.0 KB");
}

#[test]
fn an_interrupt_cancels_the_query_and_keeps_the_shell() {
    let shell = Shell::new();
    shell.write(".datafusionrc", STRICT);
    let mut command = shell.command(&["-q", "--format", "csv"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut keys = child.stdin.take().unwrap();
    let mut screen = BufReader::new(child.stdout.take().unwrap());

    let endless = "SELECT sum(value) FROM range(1000000000000000)";
    writeln!(keys, "{SUMS};\n{endless};").unwrap();
    let mut shown = String::new();
    while !shown.contains(SUMS_AS_CSV) {
        assert!(screen.read_line(&mut shown).unwrap() > 0, "{shown}");
    }
    thread::sleep(Duration::from_secs(2));
    // SAFETY: the process is this test's child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGINT) }, 0);
    writeln!(keys, "{SUMS};\nSHOW cuda.mode;").unwrap();
    drop(keys);
    shown.clear();
    screen.read_to_string(&mut shown).unwrap();
    assert!(child.wait().unwrap().success());
    assert_has(&shown, &format!("^C\n{SUMS_AS_CSV}"));
    assert_has(&shown, "cuda.mode,strict");
}
