//! Threads and kernel compilers within a cgroup's limits. Making a real one takes privileges, so a
//! preloaded library leads the binary to a folder with the files of one.

use std::process::Command;
use std::{fs, thread};

use crate::command::{Invocation, assert_holds, hipwright};
use crate::emulator;
use crate::support::{or_skip, repository};

#[test]
fn threads_and_compilers_stay_within_a_cgroup_s_limits() {
    let cores = thread::available_parallelism().unwrap().get();
    if !emulator::is_available() || or_skip((cores > 1).then_some(()).ok_or("one core")).is_none() {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let (root, library) = (scratch.path(), scratch.path().join("cgroups.so"));
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++17", "-fPIC", "-shared", "-o"]).arg(&library);
    Invocation(compiler).arg(repository("tests/suite/cgroups.cpp")).exits(0);
    fs::create_dir(root.join("mocked")).unwrap();

    for (quota, mebibytes, used, threads, compilers) in
        [(2, 1024, 100, 2, 2), (1, 1024, 100, 1, 1), (2, 1024, 900, 2, 1), (2, 100, 10, 2, 1)]
    {
        // Unlike version 2, version 1 may be mounted anywhere. Cached files fill this one up.
        for (name, text) in [
            ("cgroup", "1:cpu,memory:/mocked".into()),
            ("mountinfo", format!("2 1 0:1 / {} rw - cgroup cgroup rw,cpu,memory", root.display())),
            ("mocked/cpu.cfs_period_us", "1000".into()),
            ("mocked/cpu.cfs_quota_us", (quota * 1000).to_string()),
            ("mocked/memory.limit_in_bytes", (mebibytes << 20).to_string()),
            ("mocked/memory.usage_in_bytes", (mebibytes << 20).to_string()),
            ("mocked/memory.stat", format!("total_rss {}", used << 20)),
            ("memory.limit_in_bytes", i64::MAX.to_string()),
            ("memory.usage_in_bytes", (mebibytes << 20).to_string()),
        ] {
            fs::write(root.join(name), text + "\n").unwrap();
        }
        let within = |command: Invocation| {
            let command = command.env("LD_PRELOAD", &library).env("CGROUP_FILES", root);
            command.env("HIPWRIGHT_CACHE_DIR", "/dev/null").exits(0)
        };
        let devices = within(hipwright("devices")).stdout;
        assert_holds(&devices, &[&format!("kernels on {threads} thread")]);
        let compile = "compile --gpu models/example.onnx --batch 1 --log-level debug";
        let log = within(emulator::hipwright("gfx942", compile)).stderr;
        assert_holds(&log, &[&format!("compiling {compilers} kernels at a time")]);
    }
}
