; What the runtime needs of Linux and macOS. windows.ll defines the same functions.

declare i64 @PyThread_get_thread_ident()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)

; Set by native.py.
@monotonic_clock = global i64 0
@lending_advice = global i64 0       ; MADV_FREE

define internal i64 @this_thread() nounwind {
  %me = call i64 @PyThread_get_thread_ident()
  ret i64 %me
}

; In nanoseconds.
define internal i64 @now() nounwind {
  %time.at = alloca [2 x i64]
  %clock = load i64, ptr @monotonic_clock
  %clock.int = trunc i64 %clock to i32
  %status = call i32 @clock_gettime(i32 %clock.int, ptr %time.at)
  %time = load [2 x i64], ptr %time.at
  %seconds = extractvalue [2 x i64] %time, 0
  %fraction = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

; Null if there can be no more threads.
define internal ptr @start_thread(ptr %function, ptr %argument) nounwind {
  %thread.at = alloca ptr
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr %function, ptr %argument)
  %runs = icmp eq i32 %error, 0
  %started = load ptr, ptr %thread.at
  %thread = select i1 %runs, ptr %started, ptr null
  ret ptr %thread
}

define internal void @join_thread(ptr %thread) nounwind {
  %status = call i32 @pthread_join(ptr %thread, ptr null)
  ret void
}

define internal void @give_way() nounwind {
  %status = call i32 @sched_yield()
  ret void
}

; Lets the system take these pages back if it needs them. False if it cannot.
define internal i1 @lend_pages(ptr %start, i64 %length) nounwind {
  %advice = load i64, ptr @lending_advice
  %advice.int = trunc i64 %advice to i32
  %status = call i32 @madvise(ptr %start, i64 %length, i32 %advice.int)
  %is.lent = icmp eq i32 %status, 0
  ret i1 %is.lent
}
