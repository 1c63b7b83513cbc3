; The native half of the CPU back end: calls from Python, the thread pool and the buffer pool.
; It is LLVM text so that fusejit needs no C compiler. native.py loads it.

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)

; Set by native.py.
@none = global ptr null
@data_offset = global i64 0          ; of the data pointer in an ndarray
@set_handler = global ptr null       ; PyDataMem_SetHandler
@pool_handler = global ptr null      ; the capsule that holds the functions at the end of this file
@numpy_malloc = global ptr null      ; NumPy's own allocator, which asks for huge pages
@numpy_free = global ptr null
@numpy_context = global ptr null

; ---------------------------------------------------------------- launching

; A record is [kernel, threads, release the GIL, phases, pointer to the numbers, tasks of each phase...].
; launch(record, *arrays), as a METH_FASTCALL function.
define ptr @launch(ptr %self, ptr %arrays, i64 %count) nounwind {
entry:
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
  br i1 %more, label %unwrap, label %decide
decide:
  %release.at = getelementptr i64, ptr %record, i64 2
  %release = load i64, ptr %release.at
  %is.long = icmp ne i64 %release, 0
  br i1 %is.long, label %long, label %short
short:
  call void @run_phases(ptr %record, ptr %buffers)
  br label %done
long:
  %state = call ptr @PyEval_SaveThread()
  call void @run_phases(ptr %record, ptr %buffers)
  call void @PyEval_RestoreThread(ptr %state)
  br label %done
done:
  %none = load ptr, ptr @none
  call void @Py_IncRef(ptr %none)
  ret ptr %none
}

define internal void @run_phases(ptr %record, ptr %buffers) nounwind {
entry:
  %kernel = load ptr, ptr %record
  %threads.at = getelementptr i64, ptr %record, i64 1
  %threads = load i64, ptr %threads.at
  %phases.at = getelementptr i64, ptr %record, i64 3
  %phases = load i64, ptr %phases.at
  %numbers.at = getelementptr i64, ptr %record, i64 4
  %numbers = load ptr, ptr %numbers.at
  %counts = getelementptr i64, ptr %record, i64 5
  br label %phase
phase:
  %p = phi i64 [0, %entry], [%p.next, %next]
  %tasks.at = getelementptr i64, ptr %counts, i64 %p
  %tasks = load i64, ptr %tasks.at
  %team = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  %is.shared = icmp ugt i64 %team, 1
  br i1 %is.shared, label %claim, label %alone
claim:                               ; a caller that finds the pool in use works alone
  %was.busy = atomicrmw xchg ptr @pool, i64 1 acquire
  %is.ours = icmp eq i64 %was.busy, 0
  br i1 %is.ours, label %shared, label %alone
shared:
  call void @share(ptr %kernel, ptr %buffers, ptr %numbers, i64 %p, i64 %tasks, i64 %team)
  store atomic i64 0, ptr @pool release, align 8
  br label %next
alone:
  %t = phi i64 [0, %phase], [0, %claim], [%t.next, %alone]
  call void %kernel(ptr %buffers, ptr %numbers, i64 %p, i64 %t)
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

; A kernel that repeats the entries of a tape for as long as a flag is set. See tape.py.
; Its buffers are the entries, their addresses, the strides of those and the flag.
; Its numbers are how many steps, entries and addresses there are, none of them zero.
%Entry = type {ptr, i64, i64}        ; a launch's record or null for a copy, its first address, the bytes to copy
define void @play_tape(ptr %buffers, ptr %numbers, i64 %phase, i64 %task) nounwind {
entry:
  %given = load [4 x ptr], ptr %buffers
  %entries = extractvalue [4 x ptr] %given, 0
  %addresses = extractvalue [4 x ptr] %given, 1
  %strides = extractvalue [4 x ptr] %given, 2
  %flag.at = extractvalue [4 x ptr] %given, 3
  %counts = load [3 x i64], ptr %numbers
  %steps = extractvalue [3 x i64] %counts, 0
  %entry.count = extractvalue [3 x i64] %counts, 1
  %address.count = extractvalue [3 x i64] %counts, 2
  br label %step
step:
  %t = phi i64 [0, %entry], [%t.next, %stepped]
  br label %item
item:
  %k = phi i64 [0, %step], [%k.next, %played]
  %item.at = getelementptr %Entry, ptr %entries, i64 %k
  %fields = load %Entry, ptr %item.at
  %record = extractvalue %Entry %fields, 0
  %first = extractvalue %Entry %fields, 1
  %own = getelementptr ptr, ptr %addresses, i64 %first
  %is.copy = icmp eq ptr %record, null
  br i1 %is.copy, label %copy, label %launch
launch:
  call void @run_phases(ptr %record, ptr %own)
  br label %played
copy:
  %ends = load [2 x ptr], ptr %own
  %target = extractvalue [2 x ptr] %ends, 0
  %source = extractvalue [2 x ptr] %ends, 1
  %bytes = extractvalue %Entry %fields, 2
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 0)
  br label %played
played:
  %k.next = add i64 %k, 1
  %more.items = icmp slt i64 %k.next, %entry.count
  br i1 %more.items, label %item, label %advance
advance:
  %a = phi i64 [0, %played], [%a.next, %advance]
  %address.at = getelementptr ptr, ptr %addresses, i64 %a
  %stride.at = getelementptr i64, ptr %strides, i64 %a
  %address = load ptr, ptr %address.at
  %stride = load i64, ptr %stride.at
  %moved = getelementptr i8, ptr %address, i64 %stride
  store ptr %moved, ptr %address.at
  %a.next = add i64 %a, 1
  %more.addresses = icmp slt i64 %a.next, %address.count
  br i1 %more.addresses, label %advance, label %stepped
stepped:
  %t.next = add i64 %t, 1
  %more.steps = icmp slt i64 %t.next, %steps
  %flag = load i8, ptr %flag.at
  %is.set = icmp ne i8 %flag, 0
  %goes.on = and i1 %more.steps, %is.set
  br i1 %goes.on, label %step, label %done
done:
  ret void
}

; ---------------------------------------------------------------- threads
;
; Each member of a team starts on its own range of tasks, which stays in its cache from call to call, and
; then takes what the others have left. The caller is member 0 and waits only for tasks that have begun,
; so a worker that gets no core delays nothing. A forked child zeroes all of this state.

%Job = type {ptr, ptr, ptr, i64, i64}                  ; kernel, buffers, numbers, phase, team size
%Member = type {i64, i64, i64, ptr, [12 x i64]}        ; next task, end, is asleep, semaphore
%Pool = type {i64, i64, %Job, i64, [8 x i64], i64, [15 x i64], [256 x %Member]}
; busy, workers started, job, round (odd while the job is open), padding, workers inside, padding, members
@pool = global %Pool zeroinitializer, align 128

define void @forget_workers() nounwind {
  call void @llvm.memset.p0.i64(ptr @pool, i8 0, i64 ptrtoint (ptr getelementptr (%Pool, ptr null, i64 1) to i64), i1 0)
  ret void
}

define internal void @share(ptr %kernel, ptr %buffers, ptr %numbers, i64 %phase, i64 %tasks, i64 %team) nounwind {
entry:
  %started.at = getelementptr %Pool, ptr @pool, i64 0, i32 1
  %round.at = getelementptr %Pool, ptr @pool, i64 0, i32 3
  %inside.at = getelementptr %Pool, ptr @pool, i64 0, i32 5
  %job.0 = insertvalue %Job poison, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %buffers, 1
  %job.2 = insertvalue %Job %job.1, ptr %numbers, 2
  %job.3 = insertvalue %Job %job.2, i64 %phase, 3
  %job = insertvalue %Job %job.3, i64 %team, 4
  store %Job %job, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 2)
  br label %deal
deal:
  %m = phi i64 [0, %entry], [%m.next, %deal]
  %first = phi i64 [0, %entry], [%end, %deal]
  %m.next = add i64 %m, 1
  %scaled = mul i64 %m.next, %tasks
  %end = udiv i64 %scaled, %team
  %next.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %m, i32 0
  %end.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %m, i32 1
  store i64 %first, ptr %next.at
  store i64 %end, ptr %end.at
  %more = icmp ult i64 %m.next, %team
  br i1 %more, label %deal, label %open
open:
  %opened = atomicrmw add ptr %round.at, i64 1 seq_cst
  br label %call
call:
  %w = phi i64 [1, %open], [%w.next, %called]
  %asleep.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 2
  %semaphore.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 3
  %started = load i64, ptr %started.at
  %is.new = icmp ugt i64 %w, %started
  br i1 %is.new, label %start, label %check
start:                               ; if this fails, the others take the missing worker's tasks
  store i64 %w, ptr %started.at
  %argument = inttoptr i64 %w to ptr
  %thread = call i64 @PyThread_start_new_thread(ptr @work, ptr %argument)
  br label %called
check:
  %was.asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %sleeps = icmp ne i64 %was.asleep, 0
  br i1 %sleeps, label %wake, label %called
wake:
  %semaphore = load ptr, ptr %semaphore.at
  call void @PyThread_release_lock(ptr %semaphore)
  br label %called
called:
  %w.next = add i64 %w, 1
  %more.workers = icmp ult i64 %w.next, %team
  br i1 %more.workers, label %call, label %help
help:
  call void @drain(i64 0)
  %closed = atomicrmw add ptr %round.at, i64 1 seq_cst
  br label %wait
wait:
  %spins = phi i64 [0, %help], [%spins.next, %spin], [0, %yield]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %all.out = icmp eq i64 %inside, 0
  br i1 %all.out, label %done, label %spin
spin:
  %spins.next = add i64 %spins, 1
  %keeps.spinning = icmp ult i64 %spins.next, 20000
  br i1 %keeps.spinning, label %wait, label %yield
yield:
  %yielded = call i32 @sched_yield()
  br label %wait
done:
  ret void
}

define internal void @drain(i64 %me) nounwind {
entry:
  %job = load %Job, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 2)
  %kernel = extractvalue %Job %job, 0
  %buffers = extractvalue %Job %job, 1
  %numbers = extractvalue %Job %job, 2
  %phase = extractvalue %Job %job, 3
  %team = extractvalue %Job %job, 4
  %is.member = icmp ult i64 %me, %team
  br i1 %is.member, label %member, label %done
member:
  %turn = phi i64 [0, %entry], [%turn.next, %exhausted]
  %ahead = add i64 %me, %turn
  %m = urem i64 %ahead, %team
  %next.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %m, i32 0
  %end.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %m, i32 1
  %end = load i64, ptr %end.at
  br label %take
take:
  %task = atomicrmw add ptr %next.at, i64 1 monotonic
  %is.left = icmp ult i64 %task, %end
  br i1 %is.left, label %run, label %exhausted
run:
  call void %kernel(ptr %buffers, ptr %numbers, i64 %phase, i64 %task)
  br label %take
exhausted:
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %team
  br i1 %more, label %member, label %done
done:
  ret void
}

; A worker looks for the next job for about a tenth of a millisecond, giving way to any other thread, then sleeps.
define internal void @work(ptr %argument) nounwind {
entry:
  %me = ptrtoint ptr %argument to i64
  %round.at = getelementptr %Pool, ptr @pool, i64 0, i32 3
  %inside.at = getelementptr %Pool, ptr @pool, i64 0, i32 5
  %asleep.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %me, i32 2
  %semaphore.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %me, i32 3
  %semaphore = call ptr @PyThread_allocate_lock()
  %taken = call i32 @PyThread_acquire_lock(ptr %semaphore, i32 1)
  store ptr %semaphore, ptr %semaphore.at
  br label %look
look:
  %seen = phi i64 [0, %entry], [%round, %leave], [%round, %changed], [%seen, %idle], [%seen, %sleep], [%seen, %stay]
  %looks = phi i64 [0, %entry], [0, %leave], [0, %changed], [%looks.next, %idle], [0, %sleep], [0, %stay]
  %round = load atomic i64, ptr %round.at seq_cst, align 8
  %is.same = icmp eq i64 %round, %seen
  br i1 %is.same, label %idle, label %changed
changed:
  %is.open = trunc i64 %round to i1
  br i1 %is.open, label %enter, label %look
enter:                               ; the job may have closed since; it cannot end while we are inside
  %entered = atomicrmw add ptr %inside.at, i64 1 seq_cst
  %now = load atomic i64, ptr %round.at seq_cst, align 8
  %still.open = icmp eq i64 %now, %round
  br i1 %still.open, label %help, label %leave
help:
  call void @drain(i64 %me)
  br label %leave
leave:
  %left = atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %look
idle:
  %yielded = call i32 @sched_yield()
  %looks.next = add i64 %looks, 1
  %keeps.polling = icmp ult i64 %looks.next, 400
  br i1 %keeps.polling, label %look, label %doze
doze:
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %latest = load atomic i64, ptr %round.at seq_cst, align 8
  %is.quiet = icmp eq i64 %latest, %seen
  br i1 %is.quiet, label %sleep, label %stay
stay:                                ; unless a caller has already seen the flag, and is releasing the semaphore
  %was.asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %is.unseen = icmp ne i64 %was.asleep, 0
  br i1 %is.unseen, label %look, label %sleep
sleep:
  %woken = call i32 @PyThread_acquire_lock(ptr %semaphore, i32 1)
  br label %look
}

; ---------------------------------------------------------------- buffers
;
; A NumPy allocator whose blocks start on a cache line, and which keeps the latest freed ones: fresh pages
; cost as much as a light kernel. NumPy frees a block only when no array or view uses it, and holds the GIL.
; The two words before a block hold what NumPy's allocator returned, and the block's size.
; A huge block is only lent: the system takes its pages back if it needs them, so it counts for less.

@spare = internal global [32 x ptr] zeroinitializer    ; oldest first
@spare_count = internal global i64 0
@spare_bytes = global i64 0
@spare_limit = global i64 0
@huge_size = global i64 -1
@huge_discount = global i64 1
@lending_advice = global i64 0       ; MADV_FREE
@stagger = internal global i64 0

; allocate(shape, dtype), as a METH_FASTCALL function whose self is numpy.empty.
define ptr @allocate(ptr %empty, ptr %arguments, i64 %count) nounwind {
entry:
  %set = load ptr, ptr @set_handler
  %ours = load ptr, ptr @pool_handler
  %usual = call ptr %set(ptr %ours)
  %failed = icmp eq ptr %usual, null
  br i1 %failed, label %fail, label %make
make:
  %array = call ptr @PyObject_Vectorcall(ptr %empty, ptr %arguments, i64 %count, ptr null)
  %restored = call ptr %set(ptr %usual)
  call void @Py_DecRef(ptr %restored)
  call void @Py_DecRef(ptr %usual)
  ret ptr %array
fail:
  ret ptr null
}

define internal i64 @size_of(ptr %block) nounwind {
  %size.at = getelementptr i64, ptr %block, i64 -1
  %size = load i64, ptr %size.at
  ret i64 %size
}

define internal i64 @weight_of(ptr %block) nounwind {
  %size = call i64 @size_of(ptr %block)
  %huge = load i64, ptr @huge_size
  %is.huge = icmp ugt i64 %size, %huge
  %discount = load i64, ptr @huge_discount
  %discounted = udiv i64 %size, %discount
  %weight = select i1 %is.huge, i64 %discounted, i64 %size
  ret i64 %weight
}

; False if a huge block cannot be lent. Its ends, within the largest page size, stay ours.
define internal i1 @lend_if_huge(ptr %block) nounwind {
entry:
  %size = call i64 @size_of(ptr %block)
  %huge = load i64, ptr @huge_size
  %is.huge = icmp ugt i64 %size, %huge
  br i1 %is.huge, label %lend, label %small
lend:
  %address = ptrtoint ptr %block to i64
  %past.start = add i64 %address, 2097151
  %first = and i64 %past.start, -2097152
  %end = add i64 %address, %size
  %last = and i64 %end, -2097152
  %length = sub i64 %last, %first
  %start = inttoptr i64 %first to ptr
  %advice = load i64, ptr @lending_advice
  %advice.int = trunc i64 %advice to i32
  %status = call i32 @madvise(ptr %start, i64 %length, i32 %advice.int)
  %is.lent = icmp eq i32 %status, 0
  ret i1 %is.lent
small:
  ret i1 true
}

define internal ptr @take_spare(i64 %k) nounwind {
  %slot = getelementptr ptr, ptr @spare, i64 %k
  %block = load ptr, ptr %slot
  %count = load i64, ptr @spare_count
  %fewer = sub i64 %count, 1
  store i64 %fewer, ptr @spare_count
  %after = getelementptr ptr, ptr %slot, i64 1
  %moved = sub i64 %fewer, %k
  %moved.bytes = mul i64 %moved, 8
  call void @llvm.memmove.p0.p0.i64(ptr %slot, ptr %after, i64 %moved.bytes, i1 0)
  %weight = call i64 @weight_of(ptr %block)
  %bytes = load i64, ptr @spare_bytes
  %less = sub i64 %bytes, %weight
  store i64 %less, ptr @spare_bytes
  ret ptr %block
}

define internal void @give_back(ptr %block) nounwind {
  %origin.at = getelementptr ptr, ptr %block, i64 -2
  %origin = load ptr, ptr %origin.at
  %size = call i64 @size_of(ptr %block)
  %padded = add i64 %size, 4224
  %free = load ptr, ptr @numpy_free
  %context = load ptr, ptr @numpy_context
  call void %free(ptr %context, ptr %origin, i64 %padded)
  ret void
}

define ptr @pool_malloc(ptr %unused, i64 %size) nounwind {
entry:
  %count = load i64, ptr @spare_count
  br label %search
search:
  %left = phi i64 [%count, %entry], [%k, %compare]
  %none.left = icmp eq i64 %left, 0
  br i1 %none.left, label %fresh, label %compare
compare:
  %k = sub i64 %left, 1
  %slot = getelementptr ptr, ptr @spare, i64 %k
  %candidate = load ptr, ptr %slot
  %its.size = call i64 @size_of(ptr %candidate)
  %fits = icmp eq i64 %its.size, %size
  br i1 %fits, label %reuse, label %search
reuse:
  %reused = call ptr @take_spare(i64 %k)
  ret ptr %reused
fresh:
  %malloc = load ptr, ptr @numpy_malloc
  %context = load ptr, ptr @numpy_context
  %padded = add i64 %size, 4224
  %origin = call ptr %malloc(ptr %context, i64 %padded)
  %failed = icmp eq ptr %origin, null
  br i1 %failed, label %fail, label %place
place:                               ; blocks start at different places in a page, so that streams do not share cache sets
  %stagger = load i64, ptr @stagger
  %advanced = add i64 %stagger, 1344
  %shift = and i64 %advanced, 4032
  store i64 %shift, ptr @stagger
  %address = ptrtoint ptr %origin to i64
  %past.header = add i64 %address, 79
  %aligned = and i64 %past.header, -64
  %shifted = add i64 %aligned, %shift
  %block = inttoptr i64 %shifted to ptr
  %origin.at = getelementptr ptr, ptr %block, i64 -2
  %size.at = getelementptr i64, ptr %block, i64 -1
  store ptr %origin, ptr %origin.at
  store i64 %size, ptr %size.at
  ret ptr %block
fail:
  ret ptr null
}

define void @pool_free(ptr %unused, ptr %block, i64 %claimed) nounwind {
entry:
  %is.null = icmp eq ptr %block, null
  br i1 %is.null, label %done, label %measure
measure:
  %weight = call i64 @weight_of(ptr %block)
  %limit = load i64, ptr @spare_limit
  %never.fits = icmp ugt i64 %weight, %limit
  br i1 %never.fits, label %release, label %lend
lend:
  %is.kept = call i1 @lend_if_huge(ptr %block)
  br i1 %is.kept, label %room, label %release
release:
  call void @give_back(ptr %block)
  ret void
room:
  %count = load i64, ptr @spare_count
  %bytes = load i64, ptr @spare_bytes
  %more = add i64 %bytes, %weight
  %too.many = icmp eq i64 %count, 32
  %too.large = icmp ugt i64 %more, %limit
  %is.full = or i1 %too.many, %too.large
  br i1 %is.full, label %evict, label %keep
evict:
  %oldest = call ptr @take_spare(i64 0)
  call void @give_back(ptr %oldest)
  br label %room
keep:
  %slot = getelementptr ptr, ptr @spare, i64 %count
  store ptr %block, ptr %slot
  %grown = add i64 %count, 1
  store i64 %grown, ptr @spare_count
  store i64 %more, ptr @spare_bytes
  br label %done
done:
  ret void
}

define ptr @pool_calloc(ptr %unused, i64 %count, i64 %itemsize) nounwind {
entry:
  %size = mul i64 %count, %itemsize
  %block = call ptr @pool_malloc(ptr null, i64 %size)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %clear
clear:
  call void @llvm.memset.p0.i64(ptr %block, i8 0, i64 %size, i1 0)
  br label %done
done:
  ret ptr %block
}

define ptr @pool_realloc(ptr %unused, ptr %old, i64 %size) nounwind {
entry:
  %block = call ptr @pool_malloc(ptr null, i64 %size)
  %failed = icmp eq ptr %block, null
  %is.first = icmp eq ptr %old, null
  %nothing.to.move = or i1 %failed, %is.first
  br i1 %nothing.to.move, label %done, label %move
move:
  %old.size = call i64 @size_of(ptr %old)
  %kept = call i64 @llvm.umin.i64(i64 %old.size, i64 %size)
  call void @llvm.memcpy.p0.p0.i64(ptr %block, ptr %old, i64 %kept, i1 0)
  call void @pool_free(ptr null, ptr %old, i64 0)
  br label %done
done:
  ret ptr %block
}
