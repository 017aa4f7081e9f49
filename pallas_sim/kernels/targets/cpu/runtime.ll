; Runs a kernel's programs on XLA's threads. Every kernel's FFI handler calls @pallas_sim_launch.
;
; Each worker has a range of programs, which keeps its data in one core's cache from call to call, and takes
; from the others' ranges when its own is done. Each worker that wakes starts a few more, so that many start
; in the time of a few. The caller is worker 0 and never blocks: if another worker is still busy after a short
; spin, the caller returns a future, which the last worker completes.

; The leading fields of the structures in xla/ffi/api/c_api.h, which XLA keeps stable within a major version.
%List = type { i64, ptr, i64, ptr, ptr }                ; size, extension, count, types, items
%Attrs = type { i64, ptr, i64, ptr, ptr, ptr }
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List, %Attrs, ptr } ; .., api, context, stage, args, results, attrs, future
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }         ; .., dtype, data, rank, dimensions
%Extension = type { i64, i32, ptr, ptr }                ; size, type, next, metadata
%Metadata = type { i64, i64, ptr, i32, i32 }            ; size, then a version: size, extension, major, minor
%Api = type { i64, ptr, { i64, ptr, i32, i32 }, ptr, [15 x ptr] }
; Functions of %Api: 0 Error_Create, 2 Error_Destroy, 11 ThreadPool_Schedule, 12 ThreadPool_NumThreads,
; 13 Future_Create, 14 Future_SetAvailable. Each takes a structure that starts with its size and an extension.
%Call = type { i64, ptr, ptr, ptr, ptr }

; Followed in memory by the buffers' addresses, then by a %Range and scratch memory for each worker.
%Job = type {
  ptr, ; 0 the kernel: void (ptr buffers, ptr scratch, i32 first, i32 end)
  ptr, ; 1 the first %Range
  i64, ; 2 bytes from one %Range to the next
  i32, ; 3 workers
  i32, ; 4 programs taken at a time
  i32, ; 5 the next worker's number
  i32, ; 6 unfinished programs, plus one until the caller returns
  i32, ; 7 references to this job
  ptr, ; 8 the api
  ptr, ; 9 the future
  i64, ; 10 the bytes that were allocated
  ptr, ; 11 the call's context, which is valid only until the caller returns
  i32, ; 12 the workers that have been asked to start
  i32  ; 13 the workers that are using the context; the sign bit is set once the caller has withdrawn it
}
%Range = type { i32, i32, [120 x i8] }                  ; next, end, and cache lines of its own

@no_memory = private constant [49 x i8] c"out of memory for a pallas_sim kernel's scratch\0A\00"
@unknown_version = private constant [95 x i8] c"pallas_sim does not know this version of XLA's interface; upgrade it, or use ps.backend(\22xla\22)\00"
; The memory of the last large job. malloc maps such a block afresh each time, and the page faults can cost more
; than the kernel.
@spare = internal global ptr null

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i32 @llvm.umin.i32(i32, i32)

; Calls a function of the api and returns its error. The first field, which some functions set, goes to %out.
define internal ptr @api(ptr %api, i32 %number, i64 %size, ptr %a, ptr %b, ptr %c, ptr %out) {
  %call = alloca %Call
  %call.0 = insertvalue %Call zeroinitializer, i64 %size, 0
  %call.1 = insertvalue %Call %call.0, ptr %a, 2
  %call.2 = insertvalue %Call %call.1, ptr %b, 3
  %call.3 = insertvalue %Call %call.2, ptr %c, 4
  store %Call %call.3, ptr %call
  %function.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 %number
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %call)
  %first.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %first = load ptr, ptr %first.at
  store ptr %first, ptr %out
  ret ptr %error
}

; Whether a call of the api succeeded. An error is destroyed.
define internal i1 @try(ptr %api, i32 %number, i64 %size, ptr %a, ptr %b, ptr %c) {
  %unused = alloca ptr
  %error = call ptr @api(ptr %api, i32 %number, i64 %size, ptr %a, ptr %b, ptr %c, ptr %unused)
  %ok = icmp eq ptr %error, null
  br i1 %ok, label %done, label %destroy
destroy:
  call ptr @api(ptr %api, i32 2, i64 24, ptr %error, ptr null, ptr null, ptr %unused)
  br label %done
done:
  ret i1 %ok
}

define internal i64 @room(ptr %job) {
  %field = getelementptr %Job, ptr %job, i32 0, i32 10
  %bytes = load i64, ptr %field
  ret i64 %bytes
}

define internal i1 @is_large(i64 %bytes) {
  %large = icmp uge i64 %bytes, 16777216
  ret i1 %large
}

define internal void @give_back(ptr %job) {
entry:
  %bytes = call i64 @room(ptr %job)
  %large = call i1 @is_large(i64 %bytes)
  br i1 %large, label %keep, label %done
keep:
  %older = atomicrmw xchg ptr @spare, ptr %job acq_rel
  br label %done
done:
  %unwanted = phi ptr [ %job, %entry ], [ %older, %keep ]
  call void @free(ptr %unwanted)
  ret void
}

; Memory for a job, with its size set, or null.
define internal ptr @allocate(i64 %bytes) {
entry:
  %large = call i1 @is_large(i64 %bytes)
  br i1 %large, label %take, label %fresh
take:
  %spare = atomicrmw xchg ptr @spare, ptr null acq_rel
  %none = icmp eq ptr %spare, null
  br i1 %none, label %fresh, label %measure
measure:
  %room = call i64 @room(ptr %spare)
  %fits = icmp uge i64 %room, %bytes
  br i1 %fits, label %reuse, label %drop
reuse:
  ret ptr %spare
drop:
  call void @free(ptr %spare)
  br label %fresh
fresh:
  %job = call ptr @malloc(i64 %bytes)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %done, label %note
note:
  %field = getelementptr %Job, ptr %job, i32 0, i32 10
  store i64 %bytes, ptr %field
  br label %done
done:
  ret ptr %job
}

define internal void @release(ptr %job) {
  %references = getelementptr %Job, ptr %job, i32 0, i32 7
  %before = atomicrmw sub ptr %references, i32 1 acq_rel
  %last = icmp eq i32 %before, 1
  br i1 %last, label %free, label %done
free:
  call void @give_back(ptr %job)
  br label %done
done:
  ret void
}

define internal ptr @range(ptr %job, i32 %worker) {
  %first.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %first = load ptr, ptr %first.at
  %stride.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %stride = load i64, ptr %stride.at
  %worker.64 = zext i32 %worker to i64
  %offset = mul i64 %worker.64, %stride
  %range = getelementptr i8, ptr %first, i64 %offset
  ret ptr %range
}

; Runs programs until none is left to take, and returns how many it ran.
define internal i32 @work(ptr %job, i32 %worker) {
entry:
  %kernel = load ptr, ptr %job
  %workers.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %workers = load i32, ptr %workers.at
  %chunk.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %chunk = load i32, ptr %chunk.at
  %buffers = getelementptr %Job, ptr %job, i32 1
  %own = call ptr @range(ptr %job, i32 %worker)
  %scratch = getelementptr %Range, ptr %own, i32 1
  br label %take
take:
  %visited = phi i32 [0, %entry], [%visited, %run], [%visited.next, %move]
  %ran = phi i32 [0, %entry], [%ran.next, %run], [%ran, %move]
  %turn = add i32 %worker, %visited
  %owner = urem i32 %turn, %workers
  %range = call ptr @range(ptr %job, i32 %owner)
  %end.at = getelementptr %Range, ptr %range, i32 0, i32 1
  %end = load i32, ptr %end.at
  %next = load atomic i32, ptr %range monotonic, align 4 ; many can read an empty range at once, but not add to it
  %open = icmp ult i32 %next, %end
  br i1 %open, label %claim, label %move
claim:
  %first = atomicrmw add ptr %range, i32 %chunk monotonic
  %some = icmp ult i32 %first, %end
  br i1 %some, label %run, label %move
run:
  %reach = add i32 %first, %chunk
  %stop = call i32 @llvm.umin.i32(i32 %reach, i32 %end)
  call void %kernel(ptr %buffers, ptr %scratch, i32 %first, i32 %stop)
  %taken = sub i32 %stop, %first
  %ran.next = add i32 %ran, %taken
  br label %take
move:
  %visited.next = add i32 %visited, 1
  %more = icmp ult i32 %visited.next, %workers
  br i1 %more, label %take, label %done
done:
  ret i32 %ran
}

; Counts programs as finished and lets go of the job. Whoever finishes last completes the future.
define internal void @finish(ptr %job, i32 %count) {
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 6
  %before = atomicrmw sub ptr %unfinished, i32 %count acq_rel
  %none = icmp eq i32 %before, %count
  %some = icmp ne i32 %count, 0
  %last = and i1 %none, %some
  br i1 %last, label %complete, label %done
complete:
  %api.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %api = load ptr, ptr %api.at
  %future.at = getelementptr %Job, ptr %job, i32 0, i32 9
  %future = load ptr, ptr %future.at
  call void @release(ptr %job)
  call i1 @try(ptr %api, i32 14, i64 24, ptr %future, ptr null, ptr null)
  ret void
done:
  call void @release(ptr %job)
  ret void
}

; Starts up to four more workers, unless all have been started or the context has been withdrawn.
define internal void @recruit(ptr %job) {
entry:
  %workers.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %workers = load i32, ptr %workers.at
  %references = getelementptr %Job, ptr %job, i32 0, i32 7
  %api.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Job, ptr %job, i32 0, i32 11
  %context = load ptr, ptr %context.at
  %asked.at = getelementptr %Job, ptr %job, i32 0, i32 12
  %users = getelementptr %Job, ptr %job, i32 0, i32 13
  %before = atomicrmw add ptr %users, i32 1 acq_rel
  %withdrawn = icmp slt i32 %before, 0
  br i1 %withdrawn, label %done, label %ask
ask:
  %own = phi i32 [0, %entry], [%own.next, %again]
  %asked = atomicrmw add ptr %asked.at, i32 1 monotonic
  %wanted = icmp ult i32 %asked, %workers
  br i1 %wanted, label %schedule, label %done
schedule:
  atomicrmw add ptr %references, i32 1 monotonic
  %scheduled = call i1 @try(ptr %api, i32 11, i64 40, ptr %context, ptr @task, ptr %job)
  br i1 %scheduled, label %again, label %refused
refused:
  call void @release(ptr %job)
  br label %done
again:
  %own.next = add i32 %own, 1
  %more = icmp ult i32 %own.next, 4
  br i1 %more, label %ask, label %done
done:
  atomicrmw sub ptr %users, i32 1 release
  ret void
}

; Returns once no worker uses the context, nor ever will.
define internal void @withdraw_context(ptr %job) {
entry:
  %users = getelementptr %Job, ptr %job, i32 0, i32 13
  atomicrmw or ptr %users, i32 -2147483648 acq_rel
  br label %wait
wait:
  %now = load atomic i32, ptr %users acquire, align 4
  %unused = icmp eq i32 %now, -2147483648
  br i1 %unused, label %done, label %wait
done:
  ret void
}

define internal void @task(ptr %job) {
  call void @recruit(ptr %job)
  %numbers = getelementptr %Job, ptr %job, i32 0, i32 5
  %worker = atomicrmw add ptr %numbers, i32 1 monotonic
  %ran = call i32 @work(ptr %job, i32 %worker)
  call void @finish(ptr %job, i32 %ran)
  ret void
}

; XLA maps fresh memory for a large result, and faulting that in 4 KiB at a time can take longer than the kernel.
; So a float result of 4 MiB or more asks Linux for huge pages, as NumPy's arrays do.
define internal void @ask_for_huge_pages(ptr %buffer) {
entry:
  %fields = load %Buffer, ptr %buffer
  %dtype = extractvalue %Buffer %fields, 2
  %data = extractvalue %Buffer %fields, 3
  %rank = extractvalue %Buffer %fields, 4
  %dimensions = extractvalue %Buffer %fields, 5
  %is.single = icmp eq i32 %dtype, 11
  %is.double = icmp eq i32 %dtype, 12
  %if.single = select i1 %is.single, i64 4, i64 0
  %element = select i1 %is.double, i64 8, i64 %if.single
  br label %head
head:
  %axis = phi i64 [0, %entry], [%axis.next, %multiply]
  %bytes = phi i64 [%element, %entry], [%bytes.next, %multiply]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %multiply, label %decide
multiply:
  %size.at = getelementptr i64, ptr %dimensions, i64 %axis
  %size = load i64, ptr %size.at
  %bytes.next = mul i64 %bytes, %size
  %axis.next = add i64 %axis, 1
  br label %head
decide:
  %large = icmp uge i64 %bytes, 4194304
  br i1 %large, label %advise, label %done
advise:
  %address = ptrtoint ptr %data to i64
  %negated = sub i64 0, %address
  %padding = and i64 %negated, 65535 ; to the start of a page of any usual size
  %start = getelementptr i8, ptr %data, i64 %padding
  %rest = sub i64 %bytes, %padding
  call i32 @madvise(ptr %start, i64 %rest, i32 14) ; MADV_HUGEPAGE
  br label %done
done:
  ret void
}

; Copies the data pointers of a %List of buffers, and returns the end of the copy.
define internal ptr @copy_pointers(ptr %list, ptr %target, i1 %are.results) {
entry:
  %count.at = getelementptr %List, ptr %list, i32 0, i32 2
  %count = load i64, ptr %count.at
  %items.at = getelementptr %List, ptr %list, i32 0, i32 4
  %items = load ptr, ptr %items.at
  br label %head
head:
  %k = phi i64 [0, %entry], [%k.next, %copy], [%k.next, %advise]
  %slot = getelementptr ptr, ptr %target, i64 %k
  %more = icmp ult i64 %k, %count
  br i1 %more, label %copy, label %done
copy:
  %item.at = getelementptr ptr, ptr %items, i64 %k
  %item = load ptr, ptr %item.at
  %data.at = getelementptr %Buffer, ptr %item, i32 0, i32 3
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %slot
  %k.next = add i64 %k, 1
  br i1 %are.results, label %advise, label %head
advise:
  call void @ask_for_huge_pages(ptr %item)
  br label %head
done:
  ret ptr %slot
}

; A job for the buffers of a call, or null if there is no memory for it.
define internal ptr @new_job(ptr %frame, ptr %api, ptr %context, ptr %kernel, i64 %buffers, i64 %scratch, i64 %programs, i64 %workers) {
entry:
  %stride = add i64 %scratch, 128
  %private = mul i64 %stride, %workers
  %table = mul i64 %buffers, 8
  %variable = add i64 %private, %table
  %bytes = add i64 %variable, 256
  %job = call ptr @allocate(i64 %bytes)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %done, label %fill
fill:
  %args = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %table.start = getelementptr %Job, ptr %job, i32 1
  %table.middle = call ptr @copy_pointers(ptr %args, ptr %table.start, i1 false)
  %table.end = call ptr @copy_pointers(ptr %results, ptr %table.middle, i1 true)
  %address = ptrtoint ptr %table.end to i64
  %negated = sub i64 0, %address
  %padding = and i64 %negated, 127
  %ranges = getelementptr i8, ptr %table.end, i64 %padding
  %pieces = mul i64 %workers, 32
  %piece = udiv i64 %programs, %pieces
  %chunk = call i64 @llvm.umax.i64(i64 %piece, i64 1)
  %chunk.32 = trunc i64 %chunk to i32
  %workers.32 = trunc i64 %workers to i32
  %programs.32 = trunc i64 %programs to i32
  %unfinished = add i32 %programs.32, 1
  %room = call i64 @room(ptr %job)
  %job.sized = insertvalue %Job zeroinitializer, i64 %room, 10
  %job.0 = insertvalue %Job %job.sized, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %ranges, 1
  %job.2 = insertvalue %Job %job.1, i64 %stride, 2
  %job.3 = insertvalue %Job %job.2, i32 %workers.32, 3
  %job.4 = insertvalue %Job %job.3, i32 %chunk.32, 4
  %job.5 = insertvalue %Job %job.4, i32 1, 5
  %job.6 = insertvalue %Job %job.5, i32 %unfinished, 6
  %job.7 = insertvalue %Job %job.6, i32 1, 7
  %job.8 = insertvalue %Job %job.7, ptr %api, 8
  %job.9 = insertvalue %Job %job.8, ptr %context, 11
  %job.10 = insertvalue %Job %job.9, i32 1, 12
  store %Job %job.10, ptr %job
  br label %divide
divide:
  %worker = phi i32 [0, %fill], [%worker.next, %divide]
  %first = phi i32 [0, %fill], [%end, %divide]
  %worker.next = add i32 %worker, 1
  %shares = zext i32 %worker.next to i64
  %scaled = mul i64 %shares, %programs
  %end.64 = udiv i64 %scaled, %workers
  %end = trunc i64 %end.64 to i32
  %range = call ptr @range(ptr %job, i32 %worker)
  %end.at = getelementptr %Range, ptr %range, i32 0, i32 1
  store i32 %first, ptr %range
  store i32 %end, ptr %end.at
  %more = icmp ult i32 %worker.next, %workers.32
  br i1 %more, label %divide, label %done
done:
  ret ptr %job
}

; The caller's part: starts the first workers, works, and then returns or leaves a future in the frame.
define internal void @lead(ptr %frame, ptr %api, ptr %job) {
entry:
  %future.out = alloca ptr
  call void @recruit(ptr %job)
  %ran = call i32 @work(ptr %job, i32 0)
  call void @withdraw_context(ptr %job) ; every program has been taken, so no more workers are needed
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 6
  atomicrmw sub ptr %unfinished, i32 %ran acq_rel
  br label %spin
spin:
  %spins = phi i32 [0, %entry], [%spins.next, %busy]
  %left = load atomic i32, ptr %unfinished acquire, align 4
  %finished = icmp eq i32 %left, 1
  br i1 %finished, label %done, label %busy
busy:
  %spins.next = add i32 %spins, 1
  %patient = icmp ult i32 %spins.next, 100000 ; about 30 microseconds, the cost of changing threads
  br i1 %patient, label %spin, label %defer
defer:
  call ptr @api(ptr %api, i32 13, i64 24, ptr null, ptr null, ptr null, ptr %future.out)
  %future = load ptr, ptr %future.out
  %in.job = getelementptr %Job, ptr %job, i32 0, i32 9
  %in.frame = getelementptr %Frame, ptr %frame, i32 0, i32 8
  store ptr %future, ptr %in.job
  store ptr %future, ptr %in.frame
  call void @finish(ptr %job, i32 1)
  ret void
done:
  call void @release(ptr %job)
  ret void
}

; Whether XLA's structures are laid out as above. A later minor version only adds to their ends.
define internal i1 @is_known(ptr %frame, ptr %api) {
  %major.at = getelementptr %Api, ptr %api, i32 0, i32 2, i32 2
  %major = load i32, ptr %major.at
  %minor.at = getelementptr %Api, ptr %api, i32 0, i32 2, i32 3
  %minor = load i32, ptr %minor.at
  %api.size = load i64, ptr %api
  %frame.size = load i64, ptr %frame
  %same.major = icmp eq i32 %major, 0
  %late.enough = icmp sge i32 %minor, 3
  %api.whole = icmp uge i64 %api.size, ptrtoint (ptr getelementptr (%Api, ptr null, i32 1) to i64)
  %frame.whole = icmp uge i64 %frame.size, ptrtoint (ptr getelementptr (%Frame, ptr null, i32 0, i32 8) to i64)
  %version = and i1 %same.major, %late.enough
  %sizes = and i1 %api.whole, %frame.whole
  %known = and i1 %version, %sizes
  ret i1 %known
}

; The call's first argument holds two int32: the number of programs, and the most workers worth starting.
; %scratch is in bytes per worker, a multiple of 128.
define ptr @pallas_sim_launch(ptr %frame, ptr %kernel, i64 %buffers, i64 %scratch) {
entry:
  %threads.out = alloca i64
  %unused = alloca ptr
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %execute
inspect:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %asked = icmp eq i32 %type, 1
  br i1 %asked, label %describe, label %execute
describe:
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %major = getelementptr %Metadata, ptr %metadata, i32 0, i32 3
  %minor = getelementptr %Metadata, ptr %metadata, i32 0, i32 4
  store i32 0, ptr %major
  store i32 3, ptr %minor
  ret ptr null
execute:
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %known = call i1 @is_known(ptr %frame, ptr %api)
  br i1 %known, label %read, label %decline
decline:
  %unimplemented = inttoptr i64 12 to ptr ; the code UNIMPLEMENTED
  %unknown = call ptr @api(ptr %api, i32 0, i64 32, ptr @unknown_version, ptr %unimplemented, ptr null, ptr %unused)
  ret ptr %unknown
read:
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  %args.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %args = load ptr, ptr %args.at
  %plan.buffer = load ptr, ptr %args
  %plan.at = getelementptr %Buffer, ptr %plan.buffer, i32 0, i32 3
  %plan = load ptr, ptr %plan.at
  %programs.32 = load i32, ptr %plan
  %programs = zext i32 %programs.32 to i64
  %wanted.at = getelementptr i32, ptr %plan, i32 1
  %wanted.32 = load i32, ptr %wanted.at
  %wanted = zext i32 %wanted.32 to i64
  store i64 1, ptr %threads.out
  %parallel = icmp ugt i64 %wanted, 1
  br i1 %parallel, label %count, label %prepare
count:
  call i1 @try(ptr %api, i32 12, i64 32, ptr %context, ptr %threads.out, ptr null)
  br label %prepare
prepare:
  %threads = load i64, ptr %threads.out
  %possible = call i64 @llvm.umin.i64(i64 %threads, i64 %wanted)
  %workers = call i64 @llvm.umax.i64(i64 %possible, i64 1)
  %job = call ptr @new_job(ptr %frame, ptr %api, ptr %context, ptr %kernel, i64 %buffers, i64 %scratch, i64 %programs, i64 %workers)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %refuse, label %run
refuse:
  %exhausted = inttoptr i64 8 to ptr ; the code RESOURCE_EXHAUSTED
  %error = call ptr @api(ptr %api, i32 0, i64 32, ptr @no_memory, ptr %exhausted, ptr null, ptr %unused)
  ret ptr %error
run:
  call void @lead(ptr %frame, ptr %api, ptr %job)
  ret ptr null
}
