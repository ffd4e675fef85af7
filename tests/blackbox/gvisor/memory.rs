//! System calls that take a sandbox past its memory limit, inside which gVisor can kill nothing.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::fixture::*;
use crate::limits::TINY;

/// Of a tiny sandbox, on the host.
const LIMIT_MIB: u64 = 289;

/// Each of six processes fills 120 MiB with one call, at the same moment. It exits when five have been killed.
const READERS: &str = "
import os, time
wait, go = os.pipe()
def read():
    os.close(go); os.read(wait, 1)
    held = open('/dev/zero', 'rb').read(120 << 20)
    time.sleep(3000)
children = {os.fork() or read() for _ in range(6)}
os.close(go)
while len(children) > 1:
    children.remove(os.wait()[0])
os.kill(children.pop(), 9)
raise SystemExit(1)
";

fn tiny_sandbox(settings: &str) -> (Daemon, Value, Sandbox) {
    let daemon =
        Daemon::with(&format!("{TINY}\ndrain_seconds = 0\ncapacity.pool_memory_mib = 0\n{settings}"));
    let sandbox = daemon.create(json!({"files": [{"path": "note", "content": "kept"}]}));
    let on_host = daemon.sandboxes().remove(0);
    (daemon, sandbox, on_host)
}

#[test]
fn many_large_reads_at_once_cost_their_processes_and_nothing_else() {
    let (daemon, sandbox, on_host) = tiny_sandbox("");
    let bystander = daemon.background(&sandbox, "sh", "echo up; exec cat");
    for _ in 0..2 {
        assert_eq!(daemon.python_in(&sandbox, READERS)["state"], "out_of_memory");
        assert_eq!(daemon.exec(&sandbox, "cat note"), "kept");
        eventually("it has its usual limit", || on_host.memory_limit_mib() == LIMIT_MIB);
    }
    assert_eq!(daemon.ask(&sandbox, &bystander, "alive"), "alive");
}

#[test]
fn nothing_is_killed_for_the_memory_of_a_process_that_has_exited() {
    let (daemon, sandbox, _) = tiny_sandbox("");
    let bystander = daemon.background(&sandbox, "sh", "echo up; exec cat");
    // From a size that fits to one that does not. Some exit before they are seen.
    let script = "for mib in $(seq 120 158); do dd if=/dev/zero of=/dev/null bs=${mib}M count=1; done; true";
    daemon.exec(&sandbox, script);
    assert_eq!(daemon.ask(&sandbox, &bystander, "alive"), "alive");
}

#[test]
fn forked_workers_that_share_most_of_their_memory_are_killed_until_the_sandbox_fits() {
    let daemon = Daemon::unpooled();
    let sandbox = daemon.create(json!({}));
    let on_host = daemon.sandboxes().remove(0);
    let usual_limit_mib = on_host.memory_limit_mib();
    let bystander = daemon.background(&sandbox, "sh", "echo up; exec cat");
    let workers = "
import os, time
shared = b'x' * (200 << 20)
wait, go = os.pipe()
for _ in range(200):
    if not os.fork():
        os.close(go); os.read(wait, 1)
        own = b'y' * (3 << 20)
        time.sleep(3000)
os.close(go); os.wait()
raise SystemExit(1)";
    assert_eq!(daemon.python_in(&sandbox, workers)["state"], "out_of_memory");
    let mut in_a_row = 0;
    eventually("it keeps its usual limit", || {
        in_a_row = if on_host.memory_limit_mib() == usual_limit_mib { in_a_row + 1 } else { 0 };
        in_a_row == 30
    });
    assert_eq!(daemon.ask(&sandbox, &bystander, "alive"), "alive");
}

/// Perl that forks 250 processes. At `close GO` they take the sandbox past its limit, and keep the agent from the CPU
/// until the condition holds.
fn fork_spinners(condition: &str) -> String {
    format!(
        "pipe WAIT, GO;
        for (1..250) {{
            if ($child = fork) {{ push @children, $child; next }}
            close GO; <WAIT>;
            $held = 'x'; $held x= 10 << 20;
            1 until {condition};
            exit;
        }}"
    )
}

/// Perl that has `$timer` send SIGCONT every `$nanoseconds`. System calls 222 and 223 make and start a timer.
const START_TIMER: &str = "
    ($event, $timer, $times) = (pack('qiix48', 0, 18, 0), pack('i', 0), pack('q4', (0, $nanoseconds) x 2));
    syscall(222, 1, $event, $timer) == 0 && syscall(223, unpack('i', $timer), 0, $times, 0) == 0 or die";

/// `last_step` is Perl, for just before they begin.
fn run_hundreds_of_busy_processes(daemon: &Daemon, sandbox: &Value, last_step: &str) {
    let bystander = daemon.background(sandbox, "sh", "echo up; exec cat");
    let spinners =
        fork_spinners("0") + "eval $ARGV[0]; close GO; wait for 1..150; kill KILL, @children; exit 1";
    let command =
        daemon.tell(sandbox, "/commands?wait=290", json!({"command": ["perl", "-e", spinners, last_step]}));
    assert_eq!(command["state"], "out_of_memory", "{command:#}");
    assert_eq!(daemon.ask(sandbox, &bystander, "alive"), "alive");
}

#[test]
fn hundreds_of_busy_processes_do_not_keep_the_agent_from_killing_some_and_new_commands_wait() {
    let daemon = Daemon::unpooled();
    let sandbox = daemon.create(json!({}));
    // A command that is being stopped itself may see the load stopped once, but not again and again.
    let look = "for i in 1 2 3 4 5 6 7 8; do read line <load/stat; case $line in *') T'*) ;; *) exit; esac; done; : >ran";
    std::thread::scope(|scope| {
        let load =
            scope.spawn(|| run_hundreds_of_busy_processes(&daemon, &sandbox, "symlink qq(/proc/$$), 'load'"));
        eventually("the load has ended", || {
            daemon.tell(&sandbox, "/commands?wait=1", json!({"command": ["sh", "-c", look]}));
            load.is_finished()
        });
    });
    assert_eq!(daemon.exec(&sandbox, "find -name ran"), "");
}

#[test]
fn hundreds_of_busy_processes_in_an_orphaned_group_do_not_end_the_sandbox() {
    let daemon = Daemon::unpooled();
    let sandbox = daemon.create(json!({}));
    let bystander = daemon.background(&sandbox, "sh", "echo up; exec cat");
    // gVisor would resume them all when one dies. They outlast the time that a sandbox may be over its limit.
    let spinners = fork_spinners("time - $^T > 150");
    let command = ["sh", "-c", "setsid nohup perl -e \"$0\" | cat", &spinners];
    daemon.tell(&sandbox, "/commands?wait=290", json!({"command": command}));
    assert_eq!(daemon.ask(&sandbox, &bystander, "alive"), "alive");
}

/// Perl for a child of the load. A timer keeps resuming it, and it does `action` once it sees the load stopped.
fn during_the_stop(action: &str) -> String {
    // System call 226 deletes the timer.
    format!(
        "unless (fork) {{
            close GO; $nanoseconds = 5e7; {START_TIMER};
            symlink '/proc/' . getppid, 'load';
            select undef, undef, undef, 0.05 until open(STAT, 'load/stat') && <STAT> =~ /\\) T/;
            syscall(226, unpack('i', $timer));
            {action};
            exit;
        }}
        select undef, undef, undef, 0.05 until -l 'load'"
    )
}

#[test]
fn hundreds_of_busy_processes_are_stopped_again_if_something_resumes_them() {
    let daemon = Daemon::unpooled();
    run_hundreds_of_busy_processes(&daemon, &daemon.create(json!({})), &during_the_stop("kill CONT, 0"));
}

#[test]
fn a_suspended_job_stays_suspended_meanwhile_however_new_and_one_that_was_just_resumed_goes_on() {
    let daemon = Daemon::unpooled();
    let sandbox = daemon.create(json!({}));
    for job in ["early", "late", "resumed"] {
        let script = format!("echo $$ >{job}; trap ': >{job}.got; exit' USR1; echo up; read line");
        daemon.background(&sandbox, "sh", &script);
    }
    let stopped =
        "for job in early late resumed; do grep -q ') T' /proc/$(cat $job)/stat && echo $job; done; true";
    daemon.exec(&sandbox, "kill -STOP $(cat early resumed)");
    eventually("two are suspended", || daemon.exec(&sandbox, stopped) == "early\nresumed\n");
    daemon.exec(&sandbox, "kill -USR1 $(cat early)");
    let last_step =
        "($late, $resumed) = map $_ + 0, `cat late resumed`; kill STOP, $late; kill CONT, $resumed";
    run_hundreds_of_busy_processes(&daemon, &sandbox, last_step);
    eventually("the resumed one goes on", || !daemon.exec(&sandbox, stopped).contains("resumed"));
    assert_eq!(daemon.exec(&sandbox, &format!("{stopped}; find -name '*.got'")), "early\nlate\n");

    // None has lost a signal, or is left with signals blocked.
    daemon.exec(&sandbox, "kill -CONT $(cat early late); kill -USR1 $(cat late resumed)");
    eventually("each has handled its signal", || daemon.exec(&sandbox, "ls | grep -c got; true") == "3\n");
}

#[test]
fn a_suspended_job_that_timers_keep_resuming_holds_nothing_up_and_a_pending_ctrl_z_is_kept() {
    let daemon = Daemon::unpooled();
    // One job blocks SIGTSTP with system call 14, so that it is sure to be pending at the stop.
    let jobs = format!(
        "
        unless ($job = fork) {{
            close GO; setpgrp;
            $SIG{{HUP}} = sub {{ open MARK, '>hung-up' }};
            syscall(14, 0, $set = pack('q', 1 << 19), 0, 8); kill TSTP, $$;
            sleep 1 until -e 'unblock';
            syscall(14, 1, $set, 0, 8); sleep 3000;
        }}
        symlink qq(/proc/$job), 'job';
        for $nanoseconds (map 8e6 + 1e5 * $_, 1..40) {{
            next if fork;
            close GO; {START_TIMER};
            kill STOP, $$ while 1;
        }}"
    );
    // The job is not much smaller than the busy ones, so the agent sometimes kills it too. A hang-up would not end it.
    let with_job_alive = |_| {
        let sandbox = daemon.create(json!({}));
        run_hundreds_of_busy_processes(&daemon, &sandbox, &jobs);
        assert_eq!(daemon.exec(&sandbox, "find -name hung-up"), "");
        let is_alive = daemon.exec(&sandbox, "grep -c ') [RST]' job/stat; true") == "1\n";
        if !is_alive {
            daemon.tell(&sandbox, "/stop", json!({}));
        }
        is_alive.then_some(sandbox)
    };
    let sandbox = (0..8).find_map(with_job_alive).expect("the job was killed each time");
    let state = "touch unblock; cut -d ' ' -f 3 job/stat";
    eventually("it has taken the signal", || daemon.exec(&sandbox, state) == "T\n");
}

#[test]
fn a_suspended_job_stays_suspended_even_if_a_timer_resumed_it_during_the_stop() {
    let daemon = Daemon::unpooled();
    let sandbox = daemon.create(json!({}));
    // A stop that ends just as the job suspends itself does not count.
    let job = during_the_stop("$since = time; kill TSTP, $$; open MARK, '>woke' if time - $since > 1");
    run_hundreds_of_busy_processes(&daemon, &sandbox, &job);
    assert_eq!(daemon.exec(&sandbox, "find -name woke"), "");
}

#[test]
fn a_task_keeps_its_artifacts_through_such_reads() {
    let daemon = Daemon::with(TINY);
    let command = ["python3", "-c", &format!("print('kept', file=open('note', 'w'), flush=True){READERS}")];
    let task = daemon.run(json!({"command": command, "artifacts": ["note"]}));
    assert_eq!(task["state"], "out_of_memory");
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept\n");
}

#[test]
fn a_sandbox_waits_at_its_limit_for_a_server_that_is_away() {
    let (mut daemon, sandbox, on_host) = tiny_sandbox("");
    let program = format!("import time; print('up', flush=True); time.sleep(5){READERS}");
    let readers = daemon.background(&sandbox, "python3", &program);
    daemon.stop(Signal::SIGKILL);
    let used_mib = || on_host.cgroup_number("memory.current", "memory.usage_in_bytes") >> 20;
    eventually("it is at its limit", || used_mib() >= LIMIT_MIB - 1);
    daemon.start_again();
    assert_eq!(daemon.look(&sandbox, &format!("{readers}?wait=290"))["state"], "out_of_memory");

    // As if the server had died while the limit was raised, to more than the next one would grant.
    daemon.stop(Signal::SIGKILL);
    for (on_v2, on_v1) in
        [("memory.max", "memory.memsw.limit_in_bytes"), ("memory.high", "memory.limit_in_bytes")]
    {
        let _ = fs::write(on_host.cgroup_file(on_v2, on_v1), "1T");
    }
    assert_eq!(on_host.memory_limit_mib(), 1 << 20);
    daemon.start_again();
    assert_eq!(daemon.exec(&sandbox, "cat note"), "kept");
    eventually("it has its usual limit", || on_host.memory_limit_mib() == LIMIT_MIB);
    assert_eq!(daemon.exec(&sandbox, "cat note"), "kept");
}

#[test]
fn a_sandbox_gets_no_more_than_the_operator_allows() {
    let (daemon, sandbox, _) = tiny_sandbox("capacity.burst_memory_mib = 64");
    daemon.python_in(&sandbox, &shared_memory_of(600));
    daemon.until_state(&sandbox, "out_of_memory");
    assert_mentions(&daemon.log(), &["more than the host can spare"]);
}

/// Fills the System V segment of key 7 with one call. It outlives its process, so no kill frees it.
fn shared_memory_of(mib: u32) -> String {
    format!(
        "
import ctypes, os
libc, size = ctypes.CDLL(None), ctypes.c_size_t({mib} << 20)
libc.shmat.restype = ctypes.c_void_p
segment = ctypes.c_void_p(libc.shmat(libc.shmget(7, size, 0o1600), None, 0))
libc.read(os.open('/dev/zero', os.O_RDONLY), segment, size)"
    )
}

#[test]
fn a_sandbox_that_stays_over_its_limit_is_ended_and_only_then_does_another_pass_its_own() {
    let (daemon, first, first_on_host) = tiny_sandbox("");
    let second = daemon.create(json!({}));
    daemon.python_in(&first, &shared_memory_of(300));
    assert!(first_on_host.memory_limit_mib() > LIMIT_MIB);
    assert_eq!(daemon.python_in(&second, READERS)["state"], "out_of_memory");
    assert!(!first_on_host.proc("root").exists());
    daemon.until_state(&first, "out_of_memory");
    assert_eq!(daemon.exec(&second, "echo on"), "on\n");
}

#[test]
fn a_sandbox_may_stay_over_its_limit_for_longer_while_no_other_waits() {
    let (daemon, sandbox, on_host) = tiny_sandbox("");
    daemon.python_in(&sandbox, &shared_memory_of(300));
    let began = Instant::now();
    eventually("the shorter time has passed", || {
        assert!(on_host.memory_limit_mib() > LIMIT_MIB);
        began.elapsed() > Duration::from_secs(70)
    });
    eventually("it has its usual limit", || {
        daemon.tell(&sandbox, "/commands?wait=5", json!({"command": ["ipcrm", "--shmem-key", "7"]}));
        on_host.memory_limit_mib() == LIMIT_MIB
    });
    assert_eq!(daemon.exec(&sandbox, "cat note"), "kept");
}
