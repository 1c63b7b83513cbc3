; The native half of the CPU back end: calls from Python, and signals.
; It is LLVM text so that fusejit needs no C compiler. native.py joins the .ll files into one module.

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_NoMemory()
declare void @Py_IncRef(ptr)
declare ptr @malloc(i64)
declare void @free(ptr)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)

; Set by native.py.
@none = global ptr null
@true = global ptr null
@false = global ptr null
@data_offset = global i64 0          ; of the data pointer in an ndarray
@main_thread = global i64 0
@signal_interval = global i64 0      ; in nanoseconds

; ---------------------------------------------------------------- arguments

; An ndarray after its object header: data, axes, extents, strides, base, dtype, flags
%Array = type {ptr, i32, ptr, ptr, ptr, ptr, i32}

; fits(record, object), as a METH_FASTCALL function. The record has a type, a dtype, a count of axes, extents and strides.
define ptr @fits(ptr %self, ptr %arguments, i64 %count) nounwind {
entry:
  %offset = load i64, ptr @data_offset
  %record.at = getelementptr i8, ptr %self, i64 %offset
  %record = load ptr, ptr %record.at
  %wanted = load {ptr, ptr, i64}, ptr %record
  %object = load ptr, ptr %arguments
  %array.at = getelementptr i8, ptr %object, i64 %offset
  %type.at = getelementptr ptr, ptr %array.at, i64 -1
  %type = load ptr, ptr %type.at
  %wanted.type = extractvalue {ptr, ptr, i64} %wanted, 0
  %is.array = icmp eq ptr %type, %wanted.type
  br i1 %is.array, label %header, label %answer
header:
  %array = load %Array, ptr %array.at
  %axes.int = extractvalue %Array %array, 1
  %extents = extractvalue %Array %array, 2
  %strides = extractvalue %Array %array, 3
  %dtype = extractvalue %Array %array, 5
  %flags = extractvalue %Array %array, 6
  %axes = sext i32 %axes.int to i64
  %wanted.dtype = extractvalue {ptr, ptr, i64} %wanted, 1
  %wanted.axes = extractvalue {ptr, ptr, i64} %wanted, 2
  %wanted.extents = getelementptr i64, ptr %record, i64 3
  %wanted.strides = getelementptr i64, ptr %wanted.extents, i64 %wanted.axes
  %aligned = and i32 %flags, 256
  %is.aligned = icmp ne i32 %aligned, 0
  %same.dtype = icmp eq ptr %dtype, %wanted.dtype
  %same.axes = icmp eq i64 %axes, %wanted.axes
  %same.type = and i1 %same.dtype, %same.axes
  %may.fit = and i1 %same.type, %is.aligned
  br i1 %may.fit, label %axis, label %answer
axis:
  %k = phi i64 [0, %header], [%k.next, %compare]
  %more = icmp slt i64 %k, %axes
  br i1 %more, label %compare, label %answer
compare:
  %same.extent = call i1 @same_word(ptr %extents, ptr %wanted.extents, i64 %k)
  %same.stride = call i1 @same_word(ptr %strides, ptr %wanted.strides, i64 %k)
  %same.axis = and i1 %same.extent, %same.stride
  %k.next = add i64 %k, 1
  br i1 %same.axis, label %axis, label %answer
answer:
  %result.at = phi ptr [@false, %entry], [@false, %header], [@true, %axis], [@false, %compare]
  %result = load ptr, ptr %result.at
  call void @Py_IncRef(ptr %result)
  ret ptr %result
}

define internal i1 @same_word(ptr %first, ptr %second, i64 %k) nounwind {
  %first.at = getelementptr i64, ptr %first, i64 %k
  %second.at = getelementptr i64, ptr %second, i64 %k
  %a = load i64, ptr %first.at
  %b = load i64, ptr %second.at
  %is.same = icmp eq i64 %a, %b
  ret i1 %is.same
}

; ---------------------------------------------------------------- launching

; kernel, its numbers, threads, release the GIL, poll, bytes of scratch memory, phases, the tasks of each phase
%Record = type {ptr, ptr, i64, i64, i64, i64, i64, [0 x i64]}
; What the threads of one launch share: @poll, the caller's thread state, when to look for signals, is cancelled
%Watch = type {ptr, ptr, i64, i64}

; launch(record, *arrays), as a METH_FASTCALL function.
define ptr @launch(ptr %self, ptr %arrays, i64 %count) nounwind {
entry:
  %watch = alloca %Watch
  %offset = load i64, ptr @data_offset
  %slots = add i64 %count, 1
  %buffers = alloca ptr, i64 %slots
  %record.at = getelementptr i8, ptr %self, i64 %offset
  %record = load ptr, ptr %record.at
  br label %unwrap
unwrap:
  %k = phi i64 [0, %entry], [%k.next, %unwrap]
  %array.at = getelementptr ptr, ptr %arrays, i64 %k
  %array = load ptr, ptr %array.at
  %data.at = getelementptr i8, ptr %array, i64 %offset
  %data = load ptr, ptr %data.at
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %k
  store ptr %data, ptr %buffer.at
  %k.next = add i64 %k, 1
  %more = icmp slt i64 %k.next, %count
  br i1 %more, label %unwrap, label %unwrapped
unwrapped:
  %bytes.at = getelementptr %Record, ptr %record, i64 0, i32 5
  %bytes = load i64, ptr %bytes.at
  %needs.scratch = icmp ne i64 %bytes, 0
  br i1 %needs.scratch, label %borrow, label %decide
borrow:
  %borrowed = call ptr @borrow_scratch(ptr @callers_scratch, i64 %bytes)
  %is.refused = icmp eq ptr %borrowed, null
  br i1 %is.refused, label %refused, label %decide
refused:
  %null = call ptr @PyErr_NoMemory()
  ret ptr %null
decide:
  %scratch = phi ptr [null, %unwrapped], [%borrowed, %borrow]
  %release.at = getelementptr %Record, ptr %record, i64 0, i32 3
  %release = load i64, ptr %release.at
  %is.long = icmp ne i64 %release, 0
  br i1 %is.long, label %long, label %short
short:
  call void @run_phases(ptr %record, ptr %buffers, ptr %scratch, ptr null)
  br label %ran
long:
  %state = call ptr @PyEval_SaveThread()
  %fresh = insertvalue %Watch {ptr @poll, ptr null, i64 0, i64 0}, ptr %state, 1
  store %Watch %fresh, ptr %watch
  call void @run_phases(ptr %record, ptr %buffers, ptr %scratch, ptr %watch)
  call void @PyEval_RestoreThread(ptr %state)
  %was.cancelled = call i1 @is_cancelled(ptr %watch)
  br label %ran
ran:
  %raises = phi i1 [false, %short], [%was.cancelled, %long]
  br i1 %needs.scratch, label %repay, label %answer
repay:
  call void @return_scratch(ptr @callers_scratch, ptr %scratch)
  br label %answer
answer:
  br i1 %raises, label %raise, label %done
raise:
  ret ptr null
done:
  %none = load ptr, ptr @none
  call void @Py_IncRef(ptr %none)
  ret ptr %none
}

define void @run_phases(ptr %record, ptr %buffers, ptr %scratch, ptr %callers.watch) nounwind {
entry:
  %fields = load %Record, ptr %record
  %kernel = extractvalue %Record %fields, 0
  %numbers = extractvalue %Record %fields, 1
  %threads = extractvalue %Record %fields, 2
  %poll = extractvalue %Record %fields, 4
  %phases = extractvalue %Record %fields, 6
  %polls = icmp ne i64 %poll, 0
  %watch = select i1 %polls, ptr %callers.watch, ptr null
  br label %phase
phase:
  %p = phi i64 [0, %entry], [%p.next, %next]
  %tasks.at = getelementptr %Record, ptr %record, i64 0, i32 7, i64 %p
  %tasks = load i64, ptr %tasks.at
  %team = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  %is.shared = icmp ugt i64 %team, 1
  br i1 %is.shared, label %claim, label %alone
claim:                               ; a caller that finds the pool in use works alone
  %was.busy = atomicrmw xchg ptr @pool, i64 1 acquire
  %is.ours = icmp eq i64 %was.busy, 0
  br i1 %is.ours, label %shared, label %alone
shared:
  call void @share(ptr %record, ptr %buffers, ptr %scratch, ptr %watch, i64 %p, i64 %tasks, i64 %team)
  store atomic i64 0, ptr @pool release, align 8
  br label %next
alone:
  %t = phi i64 [0, %phase], [0, %claim], [%t.next, %run]
  br i1 %polls, label %check, label %run
check:
  %stops = call i1 @poll(ptr %watch)
  br i1 %stops, label %done, label %run
run:
  call void %kernel(ptr %buffers, ptr %numbers, i64 %p, i64 %t, ptr %scratch, ptr %watch)
  %t.next = add i64 %t, 1
  %more.tasks = icmp slt i64 %t.next, %tasks
  br i1 %more.tasks, label %alone, label %next
next:
  %p.next = add i64 %p, 1
  %more.phases = icmp slt i64 %p.next, %phases
  br i1 %more.phases, label %phase, label %done
done:
  ret void
}

; ---------------------------------------------------------------- scratch memory
;
; A kernel's large arrays are not on the stack, which may be small. A slot keeps one block between launches,
; which starts with its size. The memory lies from the next cache line on, and the word before it points
; back to the block. Whoever finds the slot empty allocates another.

@callers_scratch = internal global ptr null

define internal ptr @borrow_scratch(ptr %slot, i64 %bytes) nounwind {
entry:
  %kept = atomicrmw xchg ptr %slot, ptr null acquire
  %is.empty = icmp eq ptr %kept, null
  br i1 %is.empty, label %allocate, label %measure
measure:
  %size = load i64, ptr %kept
  %fits = icmp uge i64 %size, %bytes
  br i1 %fits, label %found, label %allocate
allocate:
  call void @free(ptr %kept)
  %padded = add i64 %bytes, 80
  %fresh = call ptr @malloc(i64 %padded)
  %failed = icmp eq ptr %fresh, null
  br i1 %failed, label %fail, label %mark
mark:
  store i64 %bytes, ptr %fresh
  br label %found
found:
  %block = phi ptr [%kept, %measure], [%fresh, %mark]
  %address = ptrtoint ptr %block to i64
  %past.header = add i64 %address, 79
  %aligned = and i64 %past.header, -64
  %scratch = inttoptr i64 %aligned to ptr
  %block.at = getelementptr ptr, ptr %scratch, i64 -1
  store ptr %block, ptr %block.at
  ret ptr %scratch
fail:
  ret ptr null
}

define internal void @return_scratch(ptr %slot, ptr %scratch) nounwind {
  %block.at = getelementptr ptr, ptr %scratch, i64 -1
  %block = load ptr, ptr %block.at
  %other = atomicrmw xchg ptr %slot, ptr %block acq_rel
  call void @free(ptr %other)
  ret void
}

; For a loop's tapes. A process may have several C libraries, and this is the one that kernels use.
define void @release(ptr %memory) nounwind {
  call void @free(ptr %memory)
  ret void
}

; ---------------------------------------------------------------- signals
;
; Long launches poll between their tasks, and long tasks between stretches of their loops. Now and then the main
; thread takes the GIL there and runs Python's signal handlers. If one raises, every thread stops at its next poll.

define internal i1 @is_cancelled(ptr %watch) nounwind {
  %flag.at = getelementptr %Watch, ptr %watch, i64 0, i32 3
  %flag = load atomic i64, ptr %flag.at monotonic, align 8
  %is.set = icmp ne i64 %flag, 0
  ret i1 %is.set
}

; True if the launch has to stop. Without a watch it never has to.
define internal i1 @poll(ptr %watch) nounwind {
entry:
  %is.unwatched = icmp eq ptr %watch, null
  br i1 %is.unwatched, label %go, label %watched
watched:
  %is.cancelled = call i1 @is_cancelled(ptr %watch)
  br i1 %is.cancelled, label %stop, label %identify
identify:
  %me = call i64 @this_thread()
  %main = load i64, ptr @main_thread
  %is.main = icmp eq i64 %me, %main
  br i1 %is.main, label %time, label %go
time:
  %deadline.at = getelementptr %Watch, ptr %watch, i64 0, i32 2
  %deadline = load i64, ptr %deadline.at
  %now = call i64 @now()
  %is.due = icmp uge i64 %now, %deadline
  br i1 %is.due, label %due, label %go
due:
  %is.first = icmp eq i64 %deadline, 0
  br i1 %is.first, label %postpone, label %handle
handle:
  %state.at = getelementptr %Watch, ptr %watch, i64 0, i32 1
  %state = load ptr, ptr %state.at
  call void @PyEval_RestoreThread(ptr %state)
  %status = call i32 @PyErr_CheckSignals()
  %same.state = call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %cancel, label %postpone
postpone:
  %later = call i64 @now()
  %interval = load i64, ptr @signal_interval
  %next.deadline = add i64 %later, %interval
  store i64 %next.deadline, ptr %deadline.at
  br label %go
cancel:
  %flag.at = getelementptr %Watch, ptr %watch, i64 0, i32 3
  store atomic i64 1, ptr %flag.at monotonic, align 8
  br label %stop
stop:
  ret i1 true
go:
  ret i1 false
}
