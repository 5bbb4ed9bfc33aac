//! Checks that each upstream's command can be run and its folders can be written, without running or writing anything.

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
/// Flags of those interpreters that take no value and can come before the script.
const PLAIN_FLAGS: [&str; 7] = ["-u", "-B", "-O", "-OO", "-e", "-eu", "-x"];

pub(super) fn check(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for upstream in subject.config.upstreams.iter().filter(|_| subject.has_config) {
        // Skip a missing `workdir`: the config check reports it.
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
    // The worker starts in `workdir`, so relative entries of PATH are resolved against it.
    let path = std::env::join_paths(path.iter().flat_map(std::env::split_paths).map(|entry| workdir.join(entry))).ok();
    let find = |program: &str| which::which_in(program, path.as_ref(), workdir).ok();
    // Show words as the config has them, unexpanded, since a variable's value may be a secret.
    let written = |position: usize| config.command.get(position).map(|word| word.show(&|_| None)).unwrap_or_default();
    let (program, shown) = (words.first().map_or("", String::as_str), written(0));

    let Some(file) = find(program) else {
        let (fault, fix) = match (program.contains('/'), workdir.join(program).is_file()) {
            _ if program.starts_with('~') => {
                ("is not there", "gpulb expands only an unquoted ~/, so write ${HOME} or the whole path".to_owned())
            }
            (true, true) => ("may not be run", "`chmod +x` it".to_owned()),
            (true, false) => ("is not there", format!("a relative path starts at {}", workdir.display())),
            (false, true) => ("is not on PATH", format!("write ./{shown} for the file in `workdir`")),
            (false, false) => ("is not on PATH", "give its whole path, or set PATH under `env`".to_owned()),
        };
        return COMMAND.fail(format!("{name}: {shown} {fault}"), fix);
    };
    let first_line = first_line(&file);
    if first_line.starts_with("\u{feff}#!") {
        return COMMAND
            .fail(format!("{name}: {shown} has a byte-order mark before its #! line"), "save it without one");
    }
    if let Some(interpreter) = interpreters(&first_line).into_iter().find(|interpreter| find(interpreter).is_none()) {
        let fix = if interpreter.ends_with('\r') {
            "save it with Unix line ends"
        } else {
            "install that, or correct the line"
        };
        return COMMAND.fail(format!("{name}: the #! line of {shown} names {interpreter:?}, which is not there"), fix);
    }
    if let Some((position, _)) = script_of(&file, words).filter(|(_, script)| !workdir.join(script).exists()) {
        let fix = format!("a relative path starts at {}", workdir.display());
        return COMMAND.fail(format!("{name}: there is no file {}", written(position)), fix);
    }
    let place =
        if shown == program && !program.starts_with('/') { format!(" ({})", file.display()) } else { String::new() };
    COMMAND.ok(format!("{name}: {shown}{place} can be run"))
}

fn first_line(file: &Path) -> String {
    let mut start = Vec::new();
    let _ = File::open(file).map(|file| file.take(LONGEST_FIRST_LINE).read_to_end(&mut start));
    String::from_utf8_lossy(&start).split('\n').take(1).collect()
}

/// The programs that a script's `#!` line needs: two for `#!/usr/bin/env python`.
fn interpreters(first_line: &str) -> Vec<String> {
    let line = first_line.strip_prefix("#!").unwrap_or_default();
    let words: Vec<_> = line.split([' ', '\t']).filter(|word| !word.is_empty()).map(String::from).collect();
    match words.as_slice() {
        [env, program] if env.ends_with("/env") && !program.starts_with('-') => words,
        _ => words.into_iter().take(1).collect(),
    }
}

/// The `server.py` of `python -u server.py`, with its position.
fn script_of<'a>(program: &Path, words: &'a [String]) -> Option<(usize, &'a String)> {
    let name = program.file_name()?.to_str()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let first = words.iter().enumerate().skip(1).find(|(_, word)| !PLAIN_FLAGS.contains(&word.as_str()));
    first.filter(|(_, word)| INTERPRETERS.contains(&name) && !word.starts_with(['-', '+']) && !word.contains('{'))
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
