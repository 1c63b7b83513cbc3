; The thread pool.
;
; Each member of a team starts on its own range of tasks, which stays in its cache from call to call, and
; then takes what the others have left. The caller is member 0 and waits only for tasks that have begun,
; so a worker that gets no core delays nothing. Workers retire before a fork, and the child zeroes all of this state.

declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)

%Job = type {ptr, ptr, ptr, i64, i64}                  ; record, buffers, watch, phase, team size
%Member = type {i64, i64, i64, ptr, ptr, [11 x i64]}   ; next task, end, is asleep, semaphore, thread
%Pool = type {i64, i64, %Job, i64, [8 x i64], i64, [15 x i64], [256 x %Member]}
; busy, workers started, job, round (odd while the job is open), padding, workers inside, padding, members
@pool = global %Pool zeroinitializer, align 128
@retiring = internal global i64 0

; Python warns of a fork while other threads live. The next launch starts the workers again.
define void @before_fork() nounwind {
entry:
  %started.at = getelementptr %Pool, ptr @pool, i64 0, i32 1
  %round.at = getelementptr %Pool, ptr @pool, i64 0, i32 3
  %was.busy = atomicrmw xchg ptr @pool, i64 1 acquire
  %is.ours = icmp eq i64 %was.busy, 0
  br i1 %is.ours, label %announce, label %done
announce:
  %started = load i64, ptr %started.at
  store atomic i64 1, ptr @retiring seq_cst, align 8
  %changed = atomicrmw add ptr %round.at, i64 2 seq_cst
  br label %next
next:
  %before = phi i64 [0, %announce], [%w, %look], [%w, %join]
  %w = add i64 %before, 1
  %more = icmp ule i64 %w, %started
  br i1 %more, label %look, label %finish
look:
  %thread.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 4
  %thread = load ptr, ptr %thread.at
  %is.missing = icmp eq ptr %thread, null
  br i1 %is.missing, label %next, label %join
join:
  call void @wake(i64 %w)
  call void @join_thread(ptr %thread)
  store ptr null, ptr %thread.at
  %semaphore.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 3
  %semaphore = load ptr, ptr %semaphore.at
  call void @PyThread_release_lock(ptr %semaphore)
  call void @PyThread_free_lock(ptr %semaphore)
  br label %next
finish:
  store i64 0, ptr %started.at
  store atomic i64 0, ptr @retiring seq_cst, align 8
  store atomic i64 0, ptr @pool release, align 8
  br label %done
done:
  ret void
}

define void @after_fork() nounwind {
  %me = call i64 @this_thread()
  store i64 %me, ptr @main_thread
  store i64 0, ptr @retiring
  call void @llvm.memset.p0.i64(ptr @pool, i8 0, i64 ptrtoint (ptr getelementptr (%Pool, ptr null, i64 1) to i64), i1 0)
  ret void
}

define internal void @wake(i64 %w) nounwind {
entry:
  %asleep.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 2
  %was.asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %sleeps = icmp ne i64 %was.asleep, 0
  br i1 %sleeps, label %release, label %done
release:
  %semaphore.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 3
  %semaphore = load ptr, ptr %semaphore.at
  call void @PyThread_release_lock(ptr %semaphore)
  br label %done
done:
  ret void
}

define internal void @share(ptr %record, ptr %buffers, ptr %scratch, ptr %watch, i64 %phase, i64 %tasks, i64 %team) nounwind {
entry:
  %started.at = getelementptr %Pool, ptr @pool, i64 0, i32 1
  %round.at = getelementptr %Pool, ptr @pool, i64 0, i32 3
  %inside.at = getelementptr %Pool, ptr @pool, i64 0, i32 5
  %job.0 = insertvalue %Job poison, ptr %record, 0
  %job.1 = insertvalue %Job %job.0, ptr %buffers, 1
  %job.2 = insertvalue %Job %job.1, ptr %watch, 2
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
  %started = load i64, ptr %started.at
  %is.new = icmp ugt i64 %w, %started
  br i1 %is.new, label %start, label %check
start:                               ; if this fails, the others take the missing worker's tasks
  store i64 %w, ptr %started.at
  %argument = inttoptr i64 %w to ptr
  %thread.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %w, i32 4
  %thread = call ptr @start_thread(ptr @work, ptr %argument)
  store ptr %thread, ptr %thread.at
  br label %called
check:
  call void @wake(i64 %w)
  br label %called
called:
  %w.next = add i64 %w, 1
  %more.workers = icmp ult i64 %w.next, %team
  br i1 %more.workers, label %call, label %help
help:
  call void @drain(i64 0, ptr %scratch)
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
  %is.cancelled = call i1 @poll(ptr %watch)
  call void @give_way()
  br label %wait
done:
  ret void
}

define internal void @drain(i64 %me, ptr %scratch) nounwind {
entry:
  %job = load %Job, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 2)
  %record = extractvalue %Job %job, 0
  %fields = load %Record, ptr %record
  %kernel = extractvalue %Record %fields, 0
  %numbers = extractvalue %Record %fields, 1
  %buffers = extractvalue %Job %job, 1
  %watch = extractvalue %Job %job, 2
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
  br i1 %is.left, label %check, label %exhausted
check:
  %stops = call i1 @poll(ptr %watch)
  br i1 %stops, label %done, label %run
run:
  call void %kernel(ptr %buffers, ptr %numbers, i64 %phase, i64 %task, ptr %scratch, ptr %watch)
  br label %take
exhausted:
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %team
  br i1 %more, label %member, label %done
done:
  ret void
}

; A worker looks for the next job for about a tenth of a millisecond, giving way to any other thread, then sleeps.
define internal ptr @work(ptr %argument) nounwind {
entry:
  %me = ptrtoint ptr %argument to i64
  %round.at = getelementptr %Pool, ptr @pool, i64 0, i32 3
  %inside.at = getelementptr %Pool, ptr @pool, i64 0, i32 5
  %asleep.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %me, i32 2
  %semaphore.at = getelementptr %Pool, ptr @pool, i64 0, i32 7, i64 %me, i32 3
  %slot = alloca ptr
  store ptr null, ptr %slot
  %semaphore = call ptr @PyThread_allocate_lock()
  %taken = call i32 @PyThread_acquire_lock(ptr %semaphore, i32 1)
  store ptr %semaphore, ptr %semaphore.at
  br label %look
look:
  %seen = phi i64 [0, %entry], [%round, %leave], [%round, %changed], [%seen, %idle], [%seen, %sleep], [%seen, %stay]
  %looks = phi i64 [0, %entry], [0, %leave], [0, %changed], [%looks.next, %idle], [0, %sleep], [0, %stay]
  %round = load atomic i64, ptr %round.at seq_cst, align 8
  %is.same = icmp eq i64 %round, %seen
  br i1 %is.same, label %idle, label %news
news:
  %retiring = load atomic i64, ptr @retiring seq_cst, align 8
  %retires = icmp ne i64 %retiring, 0
  br i1 %retires, label %retire, label %changed
retire:
  %kept = load ptr, ptr %slot
  call void @free(ptr %kept)
  ret ptr null
changed:
  %is.open = trunc i64 %round to i1
  br i1 %is.open, label %enter, label %look
enter:                               ; the job may have closed since; it cannot end while we are inside
  %entered = atomicrmw add ptr %inside.at, i64 1 seq_cst
  %now = load atomic i64, ptr %round.at seq_cst, align 8
  %still.open = icmp eq i64 %now, %round
  br i1 %still.open, label %help, label %leave
help:                                ; a worker that gets no memory leaves its tasks to the others
  %record = load ptr, ptr getelementptr (%Pool, ptr @pool, i64 0, i32 2)
  %bytes.at = getelementptr %Record, ptr %record, i64 0, i32 5
  %bytes = load i64, ptr %bytes.at
  %scratch = call ptr @borrow_scratch(ptr %slot, i64 %bytes)
  %is.refused = icmp eq ptr %scratch, null
  br i1 %is.refused, label %leave, label %equipped
equipped:
  call void @drain(i64 %me, ptr %scratch)
  call void @return_scratch(ptr %slot, ptr %scratch)
  br label %leave
leave:
  %left = atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %look
idle:
  call void @give_way()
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
