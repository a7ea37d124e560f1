//! The mthca user ABI against the system's `<rdma/mthca-abi.h>`, as a C compiler lays it out.

use std::mem::offset_of;
use std::process::Command;

use uhca_fw_cmds::mthca::abi::*;

const HEADER: &str = "rdma/mthca-abi.h";

/// A C expression, and our value for it.
type Fact = (String, usize);

macro_rules! structs {
    ($($ours:ident = $theirs:ident { $($field:ident)* })*) => {{
        let mut facts: Vec<Fact> = Vec::new();
        $(
            // With no `..`, a field that is missing from the list does not compile.
            let $ours { $($field),* } = $ours::default();
            let name = stringify!($theirs);
            facts.push((format!("sizeof(struct {name})"), size_of::<$ours>()));
            $(
                let field = stringify!($field);
                facts.push((format!("offsetof(struct {name}, {field})"), offset_of!($ours, $field)));
                facts.push((format!("sizeof(((struct {name} *)0)->{field})"), size_of_val(&$field)));
            )*
        )*
        facts
    }};
}

/// Runs `command` to success, and returns what it printed.
fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}; install gcc"));
    assert!(
        output.status.success(),
        "{command:?} failed; is linux-libc-dev installed?\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The same expressions, with the values that the header gives them.
fn according_to_c(facts: &[Fact]) -> Vec<Fact> {
    let mut program = format!(
        "#include <stddef.h>\n#include <stdio.h>\n#include <{HEADER}>\nint main(void) {{\n"
    );
    for (expression, _) in facts {
        program += &format!("printf(\"%zu\\n\", (size_t)({expression}));\n");
    }
    program += "}\n";

    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (source, binary) = (directory.path().join("abi.c"), directory.path().join("abi"));
    std::fs::write(&source, program).unwrap();
    output_of(Command::new("cc").arg(&source).arg("-o").arg(&binary));
    let printed = output_of(&mut Command::new(&binary));
    let expressions = facts.iter().map(|(expression, _)| expression.clone());
    let values = printed.lines().map(|line| line.parse().unwrap());
    expressions.zip(values).collect()
}

#[test]
fn every_constant_size_and_offset_is_the_headers() {
    let mut facts = structs! {
        AllocUcontextResp = mthca_alloc_ucontext_resp { qp_tab_size uarc_size }
        AllocPdResp = mthca_alloc_pd_resp { pdn reserved }
        RegMr = mthca_reg_mr { mr_attrs reserved }
        CreateCq = mthca_create_cq { lkey pdn arm_db_page set_db_page arm_db_index set_db_index }
        CreateCqResp = mthca_create_cq_resp { cqn reserved }
        ResizeCq = mthca_resize_cq { lkey reserved }
        CreateSrq = mthca_create_srq { lkey db_index db_page }
        CreateSrqResp = mthca_create_srq_resp { srqn reserved }
        CreateQp = mthca_create_qp { lkey reserved sq_db_page rq_db_page sq_db_index rq_db_index }
    };
    facts.push(("MTHCA_UVERBS_ABI_VERSION".into(), VERSION as usize));
    facts.push(("MTHCA_MR_DMASYNC".into(), MR_DMASYNC as usize));

    let theirs = according_to_c(&facts);
    assert_eq!(theirs.len(), facts.len());
    for (ours, theirs) in facts.iter().zip(&theirs) {
        assert_eq!(ours, theirs);
    }
}
