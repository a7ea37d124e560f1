//! `uhca completions` and `uhca man-pages`.

use crate::{command, stdout};

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "ZSH", "fish"] {
        let script = stdout(command(&format!("completions {shell}")));
        assert!(script.contains("mcast") && script.contains("vfio-user"));
    }
}

#[test]
fn each_command_has_a_man_page() {
    let dir = tempfile::tempdir().unwrap();
    let man1 = dir.path().join("man/man1");
    let mut write = command("man-pages");
    write.arg(&man1);
    assert_eq!(stdout(write), "");
    let page = |name: &str| std::fs::read_to_string(man1.join(name)).unwrap();
    assert!(page("uhca.1").contains(r"uhca\-bench(1)"));
    assert!(page("uhca-fabric.1").contains(r"\-\-vfio\-user"));
}
