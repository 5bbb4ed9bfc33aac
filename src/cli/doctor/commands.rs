//! Checks that each upstream's command could be run, and its folders written. It runs and writes nothing.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Access, access};

use super::Subject;
use super::findings::{Check, Finding};
use crate::config::{Launch, Listeners, Origin, Supervised, WorkerPlan};

pub(super) const COMMAND: Check = Check::new("command");
const FOLDER: Check = Check::new("folder");
/// As much as the kernel reads for a `#!` line.
const LONGEST_FIRST_LINE: u64 = 256;
const INTERPRETERS: [&str; 3] = ["python", "bash", "sh"];

pub(super) fn check(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for upstream in subject.config.upstreams.iter().filter(|_| subject.has_config) {
        // The config's own line reports a folder that is not there.
        let Some(config) = upstream.workers.supervised().filter(|config| config.workdir.value.is_dir()) else {
            continue;
        };
        let unplaced =
            [WorkerPlan { number: 0, devices: Vec::new(), origin: Origin::Supervised(Arc::new(config.clone())) }];
        let plan = subject.plans.iter().find(|plan| plan.config.name == upstream.name);
        for worker in plan.map_or(unplaced.as_slice(), |plan| &plan.workers) {
            let launch = worker.launch(config, &Listeners::default(), &subject.own_path);
            findings.push(check_command(&upstream.name, config, &launch));
        }
        findings.extend(check_folders(&upstream.name, config));
    }
    findings
}

fn check_command(name: &str, config: &Supervised, Launch { words, env }: &Launch) -> Finding {
    let own_path = env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| OsString::from(path));
    let (path, workdir) = (own_path.or_else(|| std::env::var_os("PATH")), &config.workdir.value);
    // The worker starts in its folder, so relative entries of PATH start there.
    let path = std::env::join_paths(path.iter().flat_map(std::env::split_paths).map(|entry| workdir.join(entry))).ok();
    let find = |program: &str| which::which_in(program, path.as_ref(), workdir).ok();
    // As written, since a variable's value may be a secret.
    let written = |position: usize| config.command.get(position).map(|word| word.show(&|_| None)).unwrap_or_default();
    let (program, shown) = (words.first().map_or("", String::as_str), written(0));

    let Some(file) = find(program) else {
        return match (program.contains('/'), workdir.join(program).is_file()) {
            (true, true) => COMMAND.fail(format!("{name}: {shown} may not be run"), "`chmod +x` it"),
            (true, false) => COMMAND.fail(
                format!("{name}: there is no file {shown}"),
                format!("a relative path starts at {}", workdir.display()),
            ),
            (false, _) => {
                COMMAND.fail(format!("{name}: {shown} is not on PATH"), "give its whole path, or set PATH under `env`")
            }
        };
    };
    if let Some(interpreter) = interpreters(&file).into_iter().find(|interpreter| find(interpreter).is_none()) {
        let fix = if interpreter.ends_with('\r') {
            "save it with Unix line ends"
        } else {
            "install that, or correct the line"
        };
        return COMMAND.fail(format!("{name}: the #! line of {shown} names {interpreter:?}, which is not there"), fix);
    }
    if script_of(&file, words).is_some_and(|script| !workdir.join(script).exists()) {
        let fix = format!("a relative path starts at {}", workdir.display());
        return COMMAND.fail(format!("{name}: there is no file {}", written(1)), fix);
    }
    let place =
        if shown == program && !program.starts_with('/') { format!(" ({})", file.display()) } else { String::new() };
    COMMAND.ok(format!("{name}: {shown}{place} can be run"))
}

/// The programs that a script's `#!` line needs: two for `#!/usr/bin/env python`.
fn interpreters(file: &Path) -> Vec<String> {
    let mut start = Vec::new();
    let _ = File::open(file).map(|file| file.take(LONGEST_FIRST_LINE).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!").and_then(|rest| rest.split('\n').next()).unwrap_or_default();
    let words: Vec<_> = line.split([' ', '\t']).filter(|word| !word.is_empty()).map(String::from).collect();
    match words.as_slice() {
        [env, program] if env.ends_with("/env") && !program.starts_with('-') => words,
        _ => words.into_iter().take(1).collect(),
    }
}

/// The `server.py` of `python server.py`.
fn script_of<'a>(program: &Path, words: &'a [String]) -> Option<&'a String> {
    let name = program.file_name()?.to_str()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    words.get(1).filter(|word| INTERPRETERS.contains(&name) && !word.starts_with(['-', '+']) && !word.contains('{'))
}

fn check_folders(name: &str, config: &Supervised) -> Vec<Finding> {
    let may_write = |folder: &Path| access(folder, Access::WRITE_OK | Access::EXEC_OK);
    let (workdir, temporary) = (&config.workdir.value, std::env::temp_dir());
    let mut findings = vec![match (access(workdir, Access::EXEC_OK), may_write(workdir)) {
        (_, Ok(())) => FOLDER.ok(format!("{name}: {} can be written", workdir.display())),
        (Err(error), _) => {
            FOLDER.fail(format!("{name}: cannot enter {}: {error}", workdir.display()), "set another `workdir`")
        }
        (_, Err(error)) => FOLDER.warn(
            format!("{name}: cannot write in {}: {error}", workdir.display()),
            "if the server writes there, set another `workdir`, or point it at {scratch}",
        ),
    }];
    if let Some(error) = may_write(&temporary).err().filter(|_| config.needs_a_folder()) {
        let message =
            format!("{name}: cannot make a folder for {{socket}} or {{scratch}} in {}: {error}", temporary.display());
        findings.push(FOLDER.fail(message, "set TMPDIR to a folder that gpulb may write to"));
    }
    findings
}
