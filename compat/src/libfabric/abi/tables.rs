//! Objects as a program sees them, and the tables through which it calls them.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use libc::iovec;

use super::*;

/// An output argument.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

macro_rules! call {
    ($($argument:ty),* => $result:ty) => {
        Option<unsafe extern "C" fn($($argument),*) -> $result>
    };
}

/// An unsupported call. In C's conventions on Linux the caller removes the arguments and reads an
/// `int` from the low half of a result, so one function can stand for all.
pub type Unsupported = call!(=> isize);

type Table<T> = Option<&'static T>;

c_abi! {
    headers ["rdma/fi_collective.h", "rdma/fi_tagged.h", "rdma/providers/fi_prov.h"];

    struct fi_provider {
        version: u32,
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: call!(
            u32, *const c_char, *const c_char, u64, Option<&fi_info>, Out<*mut fi_info> => c_int
        ),
        fabric: call!(Option<&fi_fabric_attr>, Out<Handle>, usize => c_int),
        cleanup: call!(=> ()),
    }

    struct fid { fclass: usize, context: usize, ops: *const fi_ops }
    struct fid_fabric { fid: fid, ops: Table<fi_ops_fabric>, api_version: u32 }
    struct fid_domain { fid: fid, ops: Table<fi_ops_domain>, mr: Table<fi_ops_mr> }
    struct fid_mr { fid: fid, mem_desc: usize, key: u64 }
    struct fid_av { fid: fid, ops: Table<fi_ops_av> }
    struct fid_eq { fid: fid, ops: Table<fi_ops_eq> }
    struct fid_cq { fid: fid, ops: Table<fi_ops_cq> }
    struct fid_mc { fid: fid, fi_addr: u64 }
    struct fid_pep { fid: fid, ops: Table<fi_ops_ep>, cm: Table<fi_ops_cm> }
    struct fid_ep {
        fid: fid,
        ops: Table<fi_ops_ep>,
        cm: Table<fi_ops_cm>,
        msg: Table<fi_ops_msg>,
        rma: Table<fi_ops_rma>,
        tagged: Table<fi_ops_tagged>,
        atomic: Table<fi_ops_atomic>,
        collective: Table<fi_ops_collective>,
    }

    struct fi_ops {
        size: usize,
        close: call!(Handle => c_int),
        bind: call!(Handle, Handle, u64 => c_int),
        control: call!(Handle, c_int, *mut c_void => c_int),
        ops_open: Unsupported,
        tostr: Unsupported,
        ops_set: Unsupported,
    }

    struct fi_ops_fabric {
        size: usize,
        domain: call!(Handle, Option<&fi_info>, Out<Handle>, usize => c_int),
        passive_ep: call!(Handle, Option<&fi_info>, Out<Handle>, usize => c_int),
        eq_open: call!(Handle, Option<&fi_eq_attr>, Out<Handle>, usize => c_int),
        wait_open: Unsupported,
        trywait: call!(Handle, *const Handle, c_int => c_int),
        domain2: Unsupported,
    }

    struct fi_ops_domain {
        size: usize,
        av_open: call!(Handle, Option<&mut fi_av_attr>, Out<Handle>, usize => c_int),
        cq_open: call!(Handle, Option<&mut fi_cq_attr>, Out<Handle>, usize => c_int),
        endpoint: call!(Handle, Option<&fi_info>, Out<Handle>, usize => c_int),
        _unsupported: [Unsupported; 8],
    }

    struct fi_ops_mr {
        size: usize,
        reg: call!(Handle, *mut c_void, usize, u64, u64, u64, u64, Out<Handle>, usize => c_int),
        regv: call!(Handle, *const iovec, usize, u64, u64, u64, u64, Out<Handle>, usize => c_int),
        regattr: call!(Handle, Option<&fi_mr_attr>, u64, Out<Handle> => c_int),
    }

    struct fi_ops_av prefix {
        size: usize,
        insert: call!(Handle, *const c_void, usize, *mut u64, u64, *mut c_int => c_int),
        insertsvc: call!(Handle, *const c_char, *const c_char, *mut u64, u64, *mut c_int => c_int),
        insertsym: Unsupported,
        remove: call!(Handle, *const u64, usize, u64 => c_int),
        lookup: call!(Handle, u64, *mut u8, Option<&mut usize> => c_int),
        straddr: call!(Handle, *const c_void, *mut c_char, Option<&mut usize> => *const c_char),
        av_set: Unsupported,
    }

    struct fi_ops_eq {
        size: usize,
        read: call!(Handle, Out<u32>, *mut u8, usize, u64 => isize),
        readerr: call!(Handle, Option<&mut fi_eq_err_entry>, u64 => isize),
        write: call!(Handle, u32, *const u8, usize, u64 => isize),
        sread: Option<unsafe extern "C-unwind" fn(Handle, Out<u32>, *mut u8, usize, c_int, u64) -> isize>,
        strerror: call!(Handle, c_int, usize, *mut c_char, usize => *const c_char),
    }

    struct fi_ops_cq {
        size: usize,
        read: call!(Handle, *mut u8, usize => isize),
        readfrom: call!(Handle, *mut u8, usize, *mut u64 => isize),
        readerr: call!(Handle, *mut fi_cq_err_entry, u64 => isize),
        sread: call!(Handle, *mut u8, usize, usize, c_int => isize),
        sreadfrom: call!(Handle, *mut u8, usize, *mut u64, usize, c_int => isize),
        signal: call!(Handle => c_int),
        strerror: call!(Handle, c_int, usize, *mut c_char, usize => *const c_char),
    }

    struct fi_ops_ep {
        size: usize,
        cancel: Unsupported,
        getopt: call!(Handle, c_int, c_int, *mut u8, Option<&mut usize> => c_int),
        setopt: call!(Handle, c_int, c_int, usize, usize => c_int),
        _unsupported: [Unsupported; 4],
    }

    struct fi_ops_cm {
        size: usize,
        setname: call!(Handle, *const c_void, usize => c_int),
        getname: call!(Handle, *mut u8, Option<&mut usize> => c_int),
        getpeer: call!(Handle, *mut u8, Option<&mut usize> => c_int),
        connect: call!(Handle, *const c_void, *const u8, usize => c_int),
        listen: call!(Handle => c_int),
        accept: call!(Handle, *const u8, usize => c_int),
        reject: call!(Handle, Handle, *const u8, usize => c_int),
        shutdown: call!(Handle, u64 => c_int),
        join: call!(Handle, *const c_void, u64, Out<Handle>, usize => c_int),
    }

    struct fi_ops_msg {
        size: usize,
        recv: call!(Handle, *mut c_void, usize, usize, u64, usize => isize),
        recvv: call!(Handle, *const iovec, *const usize, usize, u64, usize => isize),
        recvmsg: call!(Handle, Option<&fi_msg>, u64 => isize),
        send: call!(Handle, *mut c_void, usize, usize, u64, usize => isize),
        sendv: call!(Handle, *const iovec, *const usize, usize, u64, usize => isize),
        sendmsg: call!(Handle, Option<&fi_msg>, u64 => isize),
        inject: call!(Handle, *mut c_void, usize, u64 => isize),
        senddata: call!(Handle, *mut c_void, usize, usize, u64, u64, usize => isize),
        injectdata: call!(Handle, *mut c_void, usize, u64, u64 => isize),
    }

    struct fi_ops_rma {
        size: usize,
        read: call!(Handle, *mut c_void, usize, usize, u64, u64, u64, usize => isize),
        readv: call!(Handle, *const iovec, *const usize, usize, u64, u64, u64, usize => isize),
        readmsg: call!(Handle, Option<&fi_msg_rma>, u64 => isize),
        write: call!(Handle, *mut c_void, usize, usize, u64, u64, u64, usize => isize),
        writev: call!(Handle, *const iovec, *const usize, usize, u64, u64, u64, usize => isize),
        writemsg: call!(Handle, Option<&fi_msg_rma>, u64 => isize),
        inject: call!(Handle, *mut c_void, usize, u64, u64, u64 => isize),
        writedata: call!(Handle, *mut c_void, usize, usize, u64, u64, u64, u64, usize => isize),
        injectdata: call!(Handle, *mut c_void, usize, u64, u64, u64, u64 => isize),
    }

    struct fi_ops_tagged { size: usize, _unsupported: [Unsupported; 9] }
    struct fi_ops_atomic { size: usize, _unsupported: [Unsupported; 13] }
    struct fi_ops_collective { size: usize, _unsupported: [Unsupported; 11] }
}
