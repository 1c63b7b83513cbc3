; What the runtime needs of Windows. posix.ll defines the same functions, and says what they do.

declare i32 @GetCurrentThreadId()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @CloseHandle(ptr)
declare i32 @SwitchToThread()

define internal i64 @this_thread() nounwind {
  %number = call i32 @GetCurrentThreadId()
  %me = zext i32 %number to i64
  ret i64 %me
}

define internal i64 @now() nounwind {
  %ticks.at = alloca i64
  %rate.at = alloca i64
  %counted = call i32 @QueryPerformanceCounter(ptr %ticks.at)
  %known = call i32 @QueryPerformanceFrequency(ptr %rate.at)
  %ticks = load i64, ptr %ticks.at
  %rate = load i64, ptr %rate.at
  %seconds = udiv i64 %ticks, %rate
  %rest = urem i64 %ticks, %rate
  %whole = mul i64 %seconds, 1000000000
  %scaled = mul i64 %rest, 1000000000
  %fraction = udiv i64 %scaled, %rate
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

define internal ptr @start_thread(ptr %function, ptr %argument) nounwind {
  %thread = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  ret ptr %thread
}

define internal void @join_thread(ptr %thread) nounwind {
  %ended = call i32 @WaitForSingleObject(ptr %thread, i32 -1)
  %closed = call i32 @CloseHandle(ptr %thread)
  ret void
}

define internal void @give_way() nounwind {
  %switched = call i32 @SwitchToThread()
  ret void
}

; Pages that Windows may discard still count against its limit, so none are kept that way.
define internal i1 @lend_pages(ptr %start, i64 %length) nounwind {
  ret i1 false
}
